// The approver's page: the open requests of all agents that are theirs to decide.
import { ApprovalCard } from "./approval-card.js";
import { h } from "./dom.js";
import { json } from "./http.js";
import { Live } from "./live.js";

const INTERVAL_MS = 2000;

export class Inbox {
  title = "Approvals";
  /** A card keeps its place once it is closed, so that the next one never slides under the pointer. */
  #cards = new Map();

  constructor(service, signal) {
    this.service = service;
    this.live = new Live(
      signal,
      (round) => this.#read(round),
      () => (service.me ? INTERVAL_MS : 100),
    );
  }

  async #read(signal) {
    const { agents } = this.service;
    const shown = new Set([...this.#cards.values()].map((card) => card.agent));
    const isMine = (agent) => shown.has(agent) || agent.me.value?.is_approver || agent.me.value?.approvals;
    const pages = await Promise.all(
      agents.filter(isMine).map(async (agent) => ({
        agent,
        ...(await json(agent.at("approvals"), { signal }).catch((problem) => ({ problem }))),
      })),
    );
    if (signal.aborted) return;
    const listed = pages.flatMap(({ agent, approvals = [] }) =>
      approvals.map((approval) => ({ agent, approval })),
    );
    listed.sort((one, other) => Date.parse(one.approval.asked_at) - Date.parse(other.approval.asked_at));
    for (const { agent, approval } of listed) {
      if (!this.#cards.has(approval.id)) this.#cards.set(approval.id, new ApprovalCard(agent, approval));
    }
    for (const [id, card] of this.#cards) {
      const page = pages.find(({ agent }) => agent === card.agent);
      if (!page?.problem) card.noteListed(listed.some(({ approval }) => approval.id === id));
      card.isServed = agents.some((agent) => agent.id === card.agent.id);
    }
    return { pages, answered: this.service.answers.length };
  }

  drawn() {
    for (const card of this.#cards.values()) card.drawn();
  }

  view() {
    const { agents, answers } = this.service;
    const { pages = [], answered } = this.live.value ?? {};
    if (this.live.value && answered < answers.length) this.live.refresh(); // Another agent has said who we are.
    const down = agents.filter(
      (agent) => agent.me.problem || pages.some((page) => page.agent === agent && page.problem),
    );
    const isKnown = answered === answers.length && agents.every(({ me }) => me.value || me.problem);
    return h(
      "div.page.inbox",
      [...this.#cards.values()].map((card) => card.view()),
      !this.#cards.size && h("p.empty", isKnown ? "Nothing waits for your decision." : "Loading…"),
      pages.some((page) => page.next) && h("p.empty", "More follow as these are decided."),
      down.length &&
        h(
          "p.notice.unknown",
          `Requests may be missing from ${down.map(({ name }) => name).join(", ")}, which cannot be reached.`,
        ),
    );
  }
}
