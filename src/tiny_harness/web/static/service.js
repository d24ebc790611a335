// The agents behind the page, as they are now, and who each of them takes the caller for.
import { json, Problem, ROOT } from "./http.js";
import { identity, rolesHeaders } from "./identity.js";
import { Live } from "./live.js";

const INTERVAL_MS = 3000;
const MS_PER_AGENT = 300;

class Agent {
  #removed = new AbortController();

  constructor(service, path, signal) {
    this.service = service;
    this.base = new URL(`./${path}/`.replace(/\/+/g, "/"), ROOT);
    const pause = () => Math.max(INTERVAL_MS, MS_PER_AGENT * service.agents.length);
    this.me = new Live(
      AbortSignal.any([signal, this.#removed.signal]),
      (round) => this.#readMe(round),
      pause,
    );
  }

  at(...path) {
    return new URL(path.map(encodeURIComponent).join("/"), this.base);
  }

  /** Why it cannot work now: "" when it is healthy, undefined before it has answered. */
  get trouble() {
    const { value, problem } = this.me;
    if (problem?.passing && problem.status !== 429) return problem.message;
    return this.service.health?.value?.[this.id] ?? (value ? "" : undefined);
  }

  /** An A2A 1.0 call, over JSON-RPC. */
  async call(method, params, options) {
    const { result, error } = await json(this.base, {
      body: { jsonrpc: "2.0", id: 1, method, params },
      ...options,
    });
    if (error) throw new Problem(error.message);
    return result;
  }

  remove() {
    this.#removed.abort();
  }

  async #readMe(signal) {
    const me = await json(this.at("console", "me"), { signal });
    if (!this.service.isSupervised)
      Object.assign(this, { name: me.agent.name, description: me.agent.description });
    const header = me.by_name?.roles_header;
    if (header) rolesHeaders.add(header);
    // The first request could not know where the roles go.
    return header && identity.roles && !me.roles.length ? json(this.at("console", "me"), { signal }) : me;
  }
}

export class Service {
  agents = [];
  /** Undefined until the server has said whether it lists agents, or is one. */
  isSupervised;

  constructor(signal) {
    this.signal = signal;
    this.roster = new Live(
      signal,
      (round) => this.#readRoster(round),
      () => INTERVAL_MS,
    );
  }

  /** What each agent that has answered says of the caller. */
  get answers() {
    return this.agents.map((agent) => agent.me.value).filter(Boolean);
  }

  get me() {
    return this.answers.find((me) => me.id) ?? this.answers[0];
  }

  /** What keeps the whole page from working. */
  get problem() {
    const problems = this.agents.map((agent) => agent.me.problem);
    return this.roster.problem ?? (problems.every(Boolean) ? problems[0] : undefined);
  }

  /** Somebody from whom details are hidden is shown only the agents that they can talk to. */
  get listed() {
    const { answers } = this;
    if (answers.length && answers.every((me) => me.is_admitted && me.sees_details)) return this.agents;
    return this.agents.filter(({ me }) =>
      me.value ? me.value.is_admitted && me.value.may_call : me.problem?.passing,
    );
  }

  get demoPeople() {
    return [
      ...new Map(this.answers.flatMap((me) => me.by_name?.people ?? []).map((one) => [one.id, one])).values(),
    ];
  }

  find(id) {
    const isIt = (agent) =>
      agent.id === id || (!this.isSupervised && (!id || id === agent.me.value?.agent.id));
    return this.agents.find(isIt);
  }

  nameOf(id) {
    return this.find(id)?.name ?? id;
  }

  async #readRoster(signal) {
    this.isSupervised ??= await json(new URL("console/me", ROOT), { signal }).then(
      () => false,
      (problem) => problem.status === 404 || Promise.reject(problem),
    );
    const listed = this.isSupervised
      ? (await json(new URL("agents", ROOT), { signal })).agents
      : [{ id: "agent", path: "" }];
    if (this.isSupervised) this.health ??= new Live(this.signal, downAgents, () => INTERVAL_MS);
    const before = this.agents;
    this.agents = listed.map((entry) => {
      const known = before.find(({ id, path }) => id === entry.id && path === entry.path);
      return Object.assign(known ?? new Agent(this, entry.path, this.signal), entry, {
        delegatesTo: entry.delegates_to ?? [],
      });
    });
    for (const agent of before) if (!this.agents.includes(agent)) agent.remove();
  }
}

/** The reason of each agent that is down. A gateway may keep /health to itself, and then none is known. */
const downAgents = (signal) =>
  json(new URL("health", ROOT), { signal }).then(
    () => ({}),
    (problem) => problem.answer?.agents ?? {},
  );
