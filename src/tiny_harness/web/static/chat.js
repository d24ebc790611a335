// The chat page: one conversation, the list of the others, and the chosen task in the panel.
import { linkTo, rename } from "./address.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { ConversationList } from "./conversation-list.js";
import { $, h } from "./dom.js";
import { Action } from "./live.js";
import { standing } from "./marks.js";
import { taskView } from "./task-view.js";
import { turnView } from "./turn-view.js";

const NEAR_END_PX = 8;

export class Chat {
  #action = new Action();
  #aside = new Action();
  #views = new WeakMap();
  #inspected;
  #isAtEnd = true;
  #wantsFocus = true;

  constructor(service, agent, id, shell, signal) {
    Object.assign(this, { service, agent, shell, title: agent.name });
    this.past = new ConversationList(agent, signal);
    this.conversation = new Conversation(agent, id, signal, () => this.past.refresh());
    this.composer = new Composer(this.conversation, this.#action, signal, () => {
      if (signal.aborted) return;
      rename(linkTo(agent.id, this.conversation.id));
      [this.#inspected, this.#isAtEnd, this.#wantsFocus, this.#aside.failure] = [undefined, true, true, ""];
      this.hasSent = true;
    });
  }

  get problem() {
    return this.conversation.live.problem;
  }

  actions() {
    return h("a.button.quiet", { href: linkTo(this.agent.id) }, "New chat");
  }

  list() {
    return this.past.view(this.conversation.id);
  }

  panel() {
    const { turns } = this.conversation;
    return taskView(turns.find(({ id }) => id === this.#inspected) ?? turns.at(-1), this.agent);
  }

  view() {
    const { conversation, agent } = this;
    const { id, order, turns } = conversation;
    if (id && order?.length === 0 && !this.hasSent) {
      return h(
        "div.page",
        h("p.empty", "You have no conversation at this address. It was deleted, or is somebody else's."),
      );
    }
    const failure = this.#action.failure || this.#aside.failure;
    const onscroll = ({ target }) => {
      this.#isAtEnd = target.scrollHeight - target.scrollTop - target.clientHeight < NEAR_END_PX;
      this.composer.noteWhatShows();
    };
    return h(
      "div",
      { id: "chat" },
      h(
        "div",
        { id: "scroll", onscroll },
        h(
          "div",
          { id: "turns" },
          conversation.hasEarlier &&
            h("button.quiet.earlier", { onclick: () => conversation.showEarlier() }, "Show earlier turns"),
          id ? turns.map((turn) => this.#turn(turn)) : this.#welcome(),
          !order && h("p.empty", "Loading…"),
        ),
      ),
      failure && h("p.notice.failure.refusal", { role: "alert" }, failure),
      agent.me.value.may_call || conversation.current
        ? this.composer.view((turn) => this.#aside.run(() => conversation.cancel(turn)))
        : h(
            "p.empty.closed",
            `${agent.name} takes no tasks from you. Only the callers that it lists can ask it.`,
          ),
      h("p.unseen", { role: "status" }, turns.length && standing(turns.at(-1))[1]),
    );
  }

  drawn() {
    if (this.#isAtEnd) $("scroll")?.scrollTo(0, $("scroll").scrollHeight);
    this.composer.noteWhatShows();
    this.composer.noteArrival();
    if (this.#wantsFocus && matchMedia("(pointer: fine)").matches) $("draft")?.focus();
    this.#wantsFocus = false;
  }

  #welcome() {
    const {
      agent: { description, examples },
      may_call,
    } = this.agent.me.value;
    const example = (text) => h("button", { dir: "auto", onclick: () => this.composer.submit(text) }, text);
    return h(
      "div.welcome",
      h("h2", this.agent.name),
      h("p", { dir: "auto" }, description),
      may_call && examples.slice(0, 4).map(example),
    );
  }

  /** A turn that neither asks nor waits is drawn once, so that a long conversation costs nothing to keep showing. */
  #turn(turn) {
    if (turn.request || turn.waiting || !this.#views.has(turn)) {
      this.#views.set(
        turn,
        turnView(turn, {
          agent: this.agent,
          download: this.#aside,
          approver: this.service.demoPeople.find(
            ({ id, roles }) => roles.length && id !== this.agent.me.value.id,
          ),
          become: this.shell.become,
          canReply:
            Boolean(turn.request) && this.conversation.wasRead(turn.request) && !this.#action.isRunning,
          reply: (data) => this.composer.reply(turn, data),
          inspect: () => {
            this.#inspected = turn.id;
            this.shell.showDrawer("task");
          },
        }),
      );
    }
    return this.#views.get(turn);
  }
}
