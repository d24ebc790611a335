// The dialog that asks who you are.
import { $ } from "./dom.js";
import { identity } from "./identity.js";

const dialog = $("sign-in");
const form = dialog.querySelector("form");
$("sign-in-close").onclick = () => dialog.close();

/** Why the server takes the caller for nobody, if it does. */
export function refusalOf(service) {
  const { problem, answers } = service;
  const isRefused = [401, 403].includes(problem?.status);
  if (!isRefused && (!answers.length || answers.some((me) => (identity.token ? me.id : me.is_admitted))))
    return "";
  const cause = identity.token ? "The token is wrong, or has expired." : "Sign in to go on.";
  return isRefused ? `${cause} The host said: ${problem.message}` : cause;
}

export function askIdentity(service, onSave) {
  const { participant, roles, token } = form.elements;
  const ways = service.answers.map((me) => me.by_name).filter(Boolean);
  const reason = refusalOf(service);
  // While the server is away, it is unknown how it names its callers.
  form.querySelector(".by-name").hidden = !ways.length && Boolean(service.answers.length || reason);
  form.querySelector(".by-roles").hidden = !(identity.roles || ways.some((way) => way.roles_header));
  for (const field of [participant, roles, token]) field.value = identity[field.name];
  Object.assign($("sign-in-reason"), { hidden: !reason, textContent: reason });
  form.onsubmit = () => {
    const fields = [participant, roles, token].map(({ name, value }) => [name, value.trim()]);
    if (reason || fields.some(([name, value]) => value !== identity[name]))
      onSave(Object.fromEntries(fields));
  };
  dialog.showModal();
}
