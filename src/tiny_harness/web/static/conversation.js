// One conversation with one agent. The server holds all of it, so a reload only has to ask again.
import { applyEvent, dataOf, hasEnded, isRunning, needsReply } from "./task.js";

const COMMAND = /^\/[\w-]+(\s|$)/;
const RETRY_MS = 1000;

// crypto.randomUUID is missing on plain-HTTP pages.
const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export class Conversation {
  tasks = [];
  #closed = new AbortController();
  #streams = new Map();
  #unconfirmed;

  /** `onChange(task)` follows every change of a task; `onProblem(problem)` gets what ends its following. */
  constructor(agent, contextId, { onChange, onProblem }) {
    Object.assign(this, { agent, contextId, onProblem });
    this.onChange = (task) => this.#closed.signal.aborted || onChange(task);
  }

  /** The task that the next message goes to, if one is still open. */
  get current() {
    return this.tasks.findLast((task) => task.id && !hasEnded(task));
  }

  close() {
    this.#closed.abort();
  }

  async load() {
    const query = { contextId: this.contextId, includeArtifacts: true, pageSize: 100 };
    const tasks = [];
    do {
      const page = await this.agent.call("ListTasks", query);
      tasks.push(...(page.tasks ?? []));
      query.pageToken = page.nextPageToken;
    } while (query.pageToken);
    this.tasks = tasks.reverse().map((task) => ({ artifacts: [], ...task }));
    for (const task of this.tasks) {
      this.onChange(task);
      if (isRunning(task)) this.#follow(task, this.#takeOver(task));
    }
  }

  say(text) {
    const task = COMMAND.test(text) ? undefined : this.current;
    // A reply names the request that is showing, so it cannot count for one that has replaced it.
    const { request_id } = (task && needsReply(task) && dataOf(task.status.message)) || {};
    return this.send(request_id ? { data: { request_id, text } } : { text }, task);
  }

  /** Resolves once the agent has accepted the message; the task is then followed in the background. */
  async send(part, task = { artifacts: [] }) {
    // A message that may have arrived is sent again under its first id, so that it cannot run twice.
    const content = JSON.stringify([part, task.id]);
    if (this.#unconfirmed?.content !== content) this.#unconfirmed = { content, messageId: newId() };
    const { messageId } = this.#unconfirmed;
    const message = { messageId, role: "ROLE_USER", parts: [part], contextId: this.contextId, taskId: task.id };

    const signal = this.#takeOver(task);
    const events = this.agent.stream("SendStreamingMessage", { message }, signal);
    try {
      const { value: first } = await events.next();
      if (!first) throw new Error("The agent stopped before it confirmed the message. Send it again.");
      task.history = [...(task.history ?? []), message];
      applyEvent(task, first);
    } catch (problem) {
      if (signal.aborted) return;
      if (task.id) this.#follow(task, signal);
      throw problem;
    }
    this.#unconfirmed = undefined;
    this.contextId ??= task.contextId;
    if (!this.tasks.includes(task)) this.tasks.push(task);
    this.onChange(task);
    this.#follow(task, signal, events);
  }

  async cancel() {
    const task = this.current;
    const canceled = await this.agent.call("CancelTask", { id: task.id });
    this.#takeOver(task);
    applyEvent(task, { task: canceled });
    this.onChange(task);
  }

  /** Ends the task's stream, since two would each append the same text. Returns the signal for the next. */
  #takeOver(task) {
    this.#streams.get(task)?.abort();
    this.#streams.set(task, new AbortController());
    return AbortSignal.any([this.#closed.signal, this.#streams.get(task).signal]);
  }

  async *#watch(task, signal) {
    yield { task: await this.agent.call("GetTask", { id: task.id }) };
    if (!isRunning(task)) return;
    try {
      yield* this.agent.stream("SubscribeToTask", { id: task.id }, signal);
    } catch (problem) {
      // Refused when the task has ended in the meantime; the next round fetches it.
      if (problem.status !== 200) throw problem;
    }
  }

  /** Until the task ends or needs a reply, through any outage of the agent. */
  async #follow(task, signal, events = this.#watch(task, signal)) {
    while (!signal.aborted) {
      try {
        for await (const event of events) {
          if (signal.aborted) return;
          applyEvent(task, event);
          task.reconnecting = false;
          this.onChange(task);
          if (!isRunning(task)) return;
        }
      } catch (problem) {
        if (signal.aborted) return;
        if (!problem.passing) return this.onProblem(problem);
        task.reconnecting = true;
        this.onChange(task);
      }
      if (!isRunning(task)) return;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      events = this.#watch(task, signal);
    }
  }
}
