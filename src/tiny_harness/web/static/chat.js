// The chat pane: shows one conversation, and sends what is typed or pressed in it.
import { Conversation } from "./conversation.js";
import { $, h } from "./dom.js";
import { isRunning, needsReply, stateOf, waitOf } from "./task.js";
import { stateLabel, taskView } from "./task-view.js";
import { turnView } from "./turn-view.js";

export class Chat {
  #articles = new Map();
  #stale = new Set();
  #inspected;
  #sending = false;

  /** `attempt(action)` shows the action's failure; `onProgress()` follows each change of a task's state. */
  constructor(agent, contextId, { attempt, onProblem, onProgress }) {
    Object.assign(this, { agent, attempt, onProgress });
    this.conversation = new Conversation(agent, contextId, { onChange: (task) => this.#changed(task), onProblem });
    this.clock = setInterval(() => this.conversation.current && this.#drawPanel(), 1000);

    $("turns").replaceChildren();
    $("draft").value = sessionStorage.getItem(this.#draftKey) ?? "";
    $("draft").oninput = () => sessionStorage.setItem(this.#draftKey, $("draft").value);
    $("draft").onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#submit($("draft").value);
    };
    $("composer").onsubmit = (event) => {
      event.preventDefault();
      this.#submit($("draft").value);
    };
    $("cancel").onclick = () => attempt(() => this.conversation.cancel());
    this.#draw();
    attempt(() => this.#load());
  }

  get #draftKey() {
    return `tiny-harness.draft ${this.agent.url}`;
  }

  close() {
    this.closed = true;
    this.conversation.close();
    clearInterval(this.clock);
  }

  async #load() {
    if (this.conversation.contextId) await this.#alone(() => this.conversation.load());
    const { skills = [] } = this.conversation.tasks.length ? {} : await this.agent.card();
    if (this.closed || this.conversation.tasks.length) return;
    const examples = skills.flatMap((skill) => skill.examples ?? []).slice(0, 4);
    $("turns").replaceChildren(h("div.welcome",
      h("h2", this.agent.name),
      h("p", this.agent.description),
      examples.map((example) => h("button", { onclick: () => this.#submit(example) }, example)),
    ));
  }

  /** One thing at a time, so that a double click sends once. */
  async #alone(action) {
    if (this.#sending) return;
    this.#sending = $("send").disabled = true;
    try {
      await action();
    } finally {
      this.#sending = $("send").disabled = false;
    }
  }

  #send(action) {
    this.#inspected = undefined;
    $("scroll").scrollTop = $("scroll").scrollHeight;
    if (matchMedia("(pointer: fine)").matches) $("draft").focus();
    return this.attempt(() => this.#alone(action));
  }

  #submit(text) {
    if (!text.trim()) return;
    this.#send(async () => {
      await this.conversation.say(text.trim());
      if (this.closed || !$("draft").value.startsWith(text)) return;
      $("draft").value = $("draft").value.slice(text.length);
      $("draft").oninput();
    });
  }

  #changed(task) {
    if (!this.#stale.size) requestAnimationFrame(() => this.closed || this.#draw());
    this.#stale.add(task);
  }

  #draw() {
    const scroll = $("scroll");
    const atEnd = scroll.scrollHeight - scroll.scrollTop - scroll.clientHeight < 80;
    const progressed = [...this.#stale].filter((task) => this.#drawTurn(task));
    this.#stale.clear();
    if (atEnd) scroll.scrollTop = scroll.scrollHeight;

    const current = this.conversation.current;
    $("cancel").hidden = !current;
    $("draft").placeholder = current && needsReply(current) ? "Reply" : `Message ${this.agent.name}`;
    this.#drawPanel();
    if (progressed.length) {
      $("announcer").textContent = stateLabel(progressed.at(-1));
      this.onProgress();
    }
  }

  /** Returns whether the task's state differs from the one last drawn. */
  #drawTurn(task) {
    if (!this.#articles.size) $("turns").replaceChildren();
    if (!this.#articles.has(task)) this.#articles.set(task, $("turns").appendChild(h("article")));
    const article = this.#articles.get(task);
    article.replaceChildren(...turnView(task, {
      reply: (part) => this.#send(() => this.conversation.send(part, task)),
      inspect: () => this.#inspect(task),
    }));
    const before = article.dataset.state;
    article.dataset.state = stateOf(task);
    article.ariaBusy = isRunning(task) && !waitOf(task);
    return before !== article.dataset.state;
  }

  #inspect(task) {
    this.#inspected = task;
    this.#drawPanel();
    if (!$("task").checkVisibility()) $("task").showPopover();
    $("task").focus();
  }

  #drawPanel() {
    $("task").replaceChildren(...taskView(this.#inspected ?? this.conversation.tasks.at(-1), this.agent));
  }
}
