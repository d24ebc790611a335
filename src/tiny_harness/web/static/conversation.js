// One conversation with one agent, kept as the server has it, whichever tab or client changes it.
import { fingerprint, TRANSFER_MS } from "./files.js";
import { jsonLines } from "./http.js";
import { kept } from "./identity.js";
import { Live, READING_MS, redraw } from "./live.js";
import { hasEnded, standing } from "./marks.js";

const PAGE = 200;
const MAX_TURNS = 2000;
const IDLE_MS = 1500;
const BUSY_MS = 50;

// crypto.randomUUID is missing on plain-HTTP pages.
const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);

export class Conversation {
  /** Undefined until the server has answered. */
  order;
  hasEarlier = false;
  #turns = new Map();
  #limit = PAGE;
  #seenAt = new Map();

  /** `onChange()` follows each change of a turn's state. */
  constructor(agent, id, signal, onChange) {
    Object.assign(this, { agent, id, onChange, me: agent.me.value, order: id ? undefined : [] });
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

  /** A chat's last message, until it is known to have arrived. It is kept without its files' bytes. */
  #unconfirmed(id) {
    return kept(this.me.id, "unconfirmed", this.agent.id, id);
  }

  /** Gives that message once, when it shows here. If it was the first, it is kept under no id. */
  takeArrived() {
    for (const id of [this.id, undefined]) {
      const sent = this.#unconfirmed(id).get();
      if (!(sent && this.turns.some((turn) => turn.message_ids.includes(sent.message.messageId)))) continue;
      this.#unconfirmed(id).forget();
      return sent;
    }
  }

  /** To that turn, or as a new one. Resolves once the agent has accepted the message. */
  async send(parts, turn, typed) {
    const unconfirmed = this.#unconfirmed(this.id);
    const [uploads, rest] = [parts.filter((part) => part.filename), parts.filter((part) => !part.filename)];
    const words = rest.filter(({ data }) => data?.request_id !== "");
    const files = uploads.map(fingerprint).sort();
    const before = unconfirmed.get();
    // A message that may have arrived is sent again as it was, so that it cannot run twice.
    // Without its files it is still that message, as a reload drops them.
    const isAgain = before && isSame(before.words, words) && (!files.length || isSame(before.files, files));
    if (!isAgain) {
      const envelope = { messageId: newId(), role: "ROLE_USER", contextId: this.id, taskId: turn?.id };
      unconfirmed.set({ words, files, typed, message: { ...envelope, parts: rest } });
    }
    const { message: bare } = unconfirmed.get();
    const message = { ...bare, parts: [...bare.parts, ...uploads] };
    const params = { message, configuration: { returnImmediately: true, historyLength: 0 } };
    try {
      const timeout = uploads.length ? TRANSFER_MS : undefined;
      const { task } = await this.agent.call("SendMessage", params, { timeout });
      unconfirmed.forget();
      this.id ??= task.contextId;
      if (!this.#turns.has(task.id)) this.#turns.set(task.id, { version: 0 });
    } catch (problem) {
      // Only the agent's own no speaks for an earlier try. An expired login says nothing of it.
      if (!problem.passing && (!isAgain || problem.status === 200)) unconfirmed.forget();
      const hasMissed = message.taskId && problem.message.includes("takes no more messages");
      if (!hasMissed || words.some(({ data }) => data?.request_id)) throw problem;
      // The turn had just ended, so this opens the next one.
      await this.send([...words, ...uploads], undefined, typed);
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
