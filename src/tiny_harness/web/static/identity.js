// Who the page says that it is. Only the server says who it really is: see `Agent.me`.
const KEY = "tiny-harness.";
const stored = (name) => sessionStorage.getItem(KEY + name) ?? localStorage.getItem(KEY + name);

export const identity = {
  participant: stored("participant") || "guest",
  roles: stored("roles") ?? "",
  token: stored("token") ?? "",
};

/** The headers in which the agents take roles, as far as they have said. */
export const rolesHeaders = new Set();

export function setIdentity({ participant, roles = "", token = "" }) {
  Object.assign(identity, { participant: participant || "guest", roles, token });
  for (const key of Object.keys(sessionStorage)) if (key.startsWith(KEY)) sessionStorage.removeItem(key);
  for (const [name, value] of Object.entries(identity)) sessionStorage.setItem(KEY + name, value);
  for (const name of ["participant", "roles"]) localStorage.setItem(KEY + name, identity[name]);
}

// A header takes one byte for each character.
const utf8 = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export function identityHeaders() {
  const headers = { "X-Participant-Id": utf8(identity.participant) };
  if (identity.roles) for (const name of rolesHeaders) headers[name] = utf8(identity.roles);
  if (identity.token) headers.Authorization = `Bearer ${identity.token}`;
  return headers;
}

const memory = new Map();

/** What is kept for as long as the page is loaded. Begin `name` with the id of the person whose it is. */
export function held(...name) {
  const key = KEY + JSON.stringify(name);
  return {
    key,
    get: () => memory.get(key),
    set: (value) => memory.set(key, value),
    forget: () => memory.delete(key),
  };
}

/** Like `held`, and also through a reload, until the identity changes. */
export function kept(...name) {
  const { key, get, set, forget } = held(...name);
  // After a change of identity and back, it was only held.
  if (get() && !(key in sessionStorage)) sessionStorage.setItem(key, JSON.stringify(get()));
  return {
    get: () => get() ?? JSON.parse(sessionStorage.getItem(key)),
    set: (value) => (set(value), sessionStorage.setItem(key, JSON.stringify(value))),
    forget: () => (forget(), sessionStorage.removeItem(key)),
  };
}
