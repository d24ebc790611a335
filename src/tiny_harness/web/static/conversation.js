// One conversation with one agent, kept as the server has it, whichever tab or client changes it.
import { TRANSFER_MS } from "./files.js";
import { jsonLines } from "./http.js";
import { Live, READING_MS, redraw } from "./live.js";
import { hasEnded, standing } from "./marks.js";

const PAGE = 200;
const MAX_TURNS = 2000;
const IDLE_MS = 1500;
const BUSY_MS = 50;

// crypto.randomUUID is missing on plain-HTTP pages.
const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export class Conversation {
  /** Undefined until the server has answered. */
  order;
  hasEarlier = false;
  #turns = new Map();
  #limit = PAGE;
  #seenAt = new Map();
  #unconfirmed;

  /** `onChange()` follows each change of a turn's state. */
  constructor(agent, id, signal, onChange) {
    Object.assign(this, { agent, id, onChange, order: id ? undefined : [] });
    const isBusy = () => this.turns.some((turn) => standing(turn)[0] === "running");
    this.live = new Live(
      signal,
      (round) => this.#follow(round),
      () => (isBusy() && !this.live.problem ? BUSY_MS : IDLE_MS),
    );
  }

  get turns() {
    return (this.order ?? []).map((id) => this.#turns.get(id)).filter((turn) => turn?.items);
  }

  /** The turn that the next message goes to: one that asks something, or else the newest that is open. */
  get current() {
    return this.turns.findLast((turn) => turn.request) ?? this.turns.findLast((turn) => !hasEnded(turn));
  }

  beginReading(request) {
    this.#seenAt.set(request.id, performance.now());
    setTimeout(redraw, READING_MS + 20);
  }

  wasRead(request) {
    return performance.now() >= this.#seenAt.get(request.id) + READING_MS;
  }

  showEarlier() {
    this.#limit = Math.min(this.#limit + PAGE, MAX_TURNS);
    this.live.refresh();
  }

  /** To that turn, or as a new one. Resolves once the agent has accepted the message. */
  async send(parts, turn) {
    // A message that may have arrived is sent again as it was, so that it cannot run twice.
    const words = parts.filter(({ data }) => data?.request_id !== "");
    const content = JSON.stringify(words);
    if (this.#unconfirmed?.content !== content) {
      const message = { messageId: newId(), role: "ROLE_USER", parts, contextId: this.id, taskId: turn?.id };
      this.#unconfirmed = { content, message };
    }
    const { message } = this.#unconfirmed;
    const params = { message, configuration: { returnImmediately: true, historyLength: 0 } };
    try {
      const timeout = parts.some((part) => part.raw) ? TRANSFER_MS : undefined;
      const { task } = await this.agent.call("SendMessage", params, { timeout });
      this.#unconfirmed = undefined;
      this.id ??= task.contextId;
      if (!this.#turns.has(task.id)) this.#turns.set(task.id, { version: 0 });
    } catch (problem) {
      if (!problem.passing) this.#unconfirmed = undefined;
      const hasMissed = message.taskId && problem.message.includes("takes no more messages");
      if (!hasMissed || words.some(({ data }) => data?.request_id)) throw problem;
      await this.send(words); // The turn had just ended, so this opens the next one.
    } finally {
      this.live.refresh();
    }
  }

  async cancel(turn) {
    await this.agent.call("CancelTask", { id: turn.id }).finally(() => this.live.refresh());
  }

  async #follow(signal) {
    if (!this.id) return;
    const known = Object.fromEntries([...this.#turns].map(([id, turn]) => [id, turn.version]));
    const body = { context_id: this.id, known, limit: this.#limit };
    for await (const { order, has_earlier, turn } of jsonLines(this.agent.at("console", "turns"), {
      body,
      signal,
    })) {
      if (signal.aborted) return;
      if (turn) this.#take(turn);
      else Object.assign(this, { order, hasEarlier: has_earlier && this.#limit < MAX_TURNS });
      this.live.problem = undefined;
      redraw();
    }
  }

  #take(turn) {
    const before = this.#turns.get(turn.id);
    this.#turns.set(turn.id, turn);
    if (turn.request && !this.#seenAt.has(turn.request.id)) this.beginReading(turn.request);
    if (before && before.state !== turn.state) this.onChange();
  }
}
