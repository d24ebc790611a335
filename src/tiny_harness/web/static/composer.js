// What is typed and attached in a chat, and what it does when it is sent.
import { $, h } from "./dom.js";
import { partOf } from "./files.js";
import { Problem } from "./http.js";
import { held, kept } from "./identity.js";
import { redraw } from "./live.js";
import { size } from "./values.js";

const COMMAND = /^\/[\w-]+(\s|$)/;
/** As in task/requests.py, which decides for every other client. */
const YES = /^(y|yes|(yes,? )?(i )?approved?|yes,? please)[.!]*$/i;
const BASE64_GROWTH = 4 / 3;

const sentFiles = new WeakSet();

export class Composer {
  /** The requests whose start has been in view. */
  #begun = new Set();

  /** `signal` aborts when the page is left. */
  constructor(conversation, action, signal, onSent) {
    Object.assign(this, {
      conversation,
      action,
      signal,
      onSent,
      agent: conversation.agent,
      me: conversation.agent.me.value,
    });
  }

  /** `request` is the id of the one that was showing when the text was begun, or null. */
  get #draft() {
    return this.#kept.get() ?? { text: "" };
  }

  get #kept() {
    return this.#unsent(this.conversation.id).draft;
  }

  get #attached() {
    return this.#unsent(this.conversation.id).attached;
  }

  /** Where the text and the files of that conversation wait. A new one has no id. */
  #unsent(id) {
    return {
      draft: kept(this.me.id, "draft", this.agent.id, id),
      attached: held(this.me.id, "files", this.agent.id, id),
    };
  }

  get #files() {
    return this.#attached.get() ?? [];
  }

  set #files(files) {
    this.#attached.set(files);
  }

  #write(text, request = this.#draft.request) {
    if (text) this.#kept.set({ text, request });
    else this.#kept.forget();
    redraw();
  }

  /** Sends a button's reply to a request. What is typed goes with a denial, as its reason. */
  reply(turn, data) {
    this.action.run(async () => {
      const { text } = this.#draft;
      const reason = data.approved === false && !YES.test(text.trim()) ? text : "";
      if (data.approved && text.trim() && !YES.test(text.trim())) {
        throw new Problem(
          "A call is approved as it stands. Clear your text to approve it, or deny it with that reason.",
        );
      }
      if (data.approved) this.#requireRead(turn.request);
      if (reason.trim()) this.#requireMeantFor(turn.request, reason);
      const parts = [
        { data: { request_id: turn.request.id, ...(reason.trim() && { text: reason.trim() }), ...data } },
      ];
      await this.#send(parts, turn, "approved" in data ? text : "");
    });
  }

  submit(typed = this.#draft.text) {
    const text = typed.trim();
    if (!(text || this.#files.length) || !this.conversation.order) return;
    this.action.run(async () => {
      const { current } = this.conversation;
      const isCommand = COMMAND.test(text) && !current?.request;
      const turn = isCommand ? undefined : current;
      const request = turn?.request;
      if (text && !isCommand) this.#requireMeantFor(request, text);
      if (request?.type === "approval") return this.#send([this.#decision(request, text)], turn, typed);
      const [files, attached] = [this.#files, this.#attached];
      const parts = [...wordsFor(turn, text), ...(await Promise.all(files.map(partOf)))];
      for (const file of files) sentFiles.add(file);
      await this.#send(parts, turn, typed);
      attached.set((attached.get() ?? []).filter((file) => !files.includes(file)));
    });
  }

  /** Text that was begun under one request must not count for another, or for none. */
  #requireMeantFor(request, text) {
    const meant = this.#draft.request;
    if (!this.#draft.text || meant === (request?.id ?? null)) return;
    this.#write(YES.test(text) ? "" : this.#draft.text, request?.id ?? null);
    const cause = meant
      ? "The request that you were answering is no longer open"
      : "A request came up while you typed";
    throw new Problem(`${cause}, so nothing was sent.${request ? " Read the new one, then reply." : ""}`);
  }

  /** Only a plain yes approves. Anything else denies the call, and the agent reads it as the reason. */
  #decision(request, text) {
    if (this.#files.length)
      throw new Problem("A decision takes no file. Approve or deny first, or remove the file.");
    if (!YES.test(text)) return { data: { request_id: request.id, approved: false, text } };
    this.#requireRead(request);
    return { data: { request_id: request.id, approved: true } };
  }

  noteWhatShows() {
    const request = this.conversation.current?.request;
    if (request && isInView(cardOf(request)?.querySelector("p"))) this.#begun.add(request.id);
  }

  /** Two tall requests can have the same end, so its buttons alone do not tell which one this is. */
  #requireRead(request) {
    const [card, isBegun] = [cardOf(request), this.#begun.has(request.id)];
    // A page is turned only once there has been time to read it.
    if (this.conversation.wasRead(request) && !(isBegun && isInView(card?.querySelector("footer")))) {
      // After the refusal is drawn, which makes the pane shorter.
      requestAnimationFrame(() => {
        if (isBegun && isInView(card)) $("scroll").scrollBy(0, $("scroll").clientHeight);
        else card?.scrollIntoView({ block: isBegun ? "nearest" : "start" });
      });
      this.conversation.beginReading(request);
    }
    if (this.conversation.wasRead(request)) return;
    this.#write(""); // It holds a yes at most. Another after it would make "yesyes", which denies the call.
    throw new Problem("Nothing was sent. Read this request to its end, then reply.");
  }

  /** The text stays until the agent has accepted it. */
  async #send(parts, turn, typed) {
    const before = this.#kept;
    await this.conversation.send(parts, turn, typed).catch((problem) => {
      if (problem.status !== 0) throw problem;
      throw new Problem("The server did not answer, so this may not have arrived. Send it again.");
    });
    const { text = "", request } = before.get() ?? {};
    const rest = text.startsWith(typed) ? text.slice(typed.length) : text;
    before.forget();
    // A new chat has an id by now, and its draft moves there. If it was left, the draft is the next one's.
    if (rest) (this.signal.aborted ? before : this.#kept).set({ text: rest, request });
    this.onSent();
  }

  /** A message that got no answer has arrived after all, so it is not to be sent again. A later edit stays. */
  noteArrival() {
    const sent = !this.action.isRunning && this.conversation.takeArrived();
    if (!sent) return;
    const { draft, attached } = this.#unsent(sent.message.contextId);
    if (draft.get()?.text === sent.typed) draft.forget();
    if (sent.files.length) attached.set(attached.get()?.filter((file) => !sentFiles.has(file)));
    this.action.failure = "";
    redraw();
  }

  #attach(files) {
    this.action.run(async () => {
      const all = [...this.#files, ...files];
      const room = Math.floor(this.me.agent.max_request_bytes / BASE64_GROWTH);
      if (all.reduce((sum, file) => sum + file.size, 0) > room) {
        throw new Problem(`A message takes ${size(room)} of files. Attach fewer, or smaller ones.`);
      }
      this.#files = all;
    });
  }

  view(onCancel) {
    const { current } = this.conversation;
    const { accepts } = this.me.agent;
    const hints = { approval: "Yes to approve, or why not", question: "Reply" };
    const remove = (file) => () => ((this.#files = this.#files.filter((each) => each !== file)), redraw());
    const onsubmit = (event) => (event.preventDefault(), this.submit());
    const take = (event, { files }) => {
      if (!(accepts.length && files.length)) return;
      event.preventDefault();
      this.#attach([...files]);
    };
    return h(
      "form",
      { id: "composer", onsubmit, ondrop: (event) => take(event, event.dataTransfer) },
      this.#files.length &&
        h(
          "div.files",
          this.#files.map((file) =>
            h(
              "button.file",
              { type: "button", "aria-label": `Remove ${file.name}`, onclick: remove(file) },
              h("bdi", file.name),
              " ×",
            ),
          ),
        ),
      h("textarea", {
        id: "draft",
        rows: 1,
        dir: "auto",
        "aria-label": "Message",
        value: this.#draft.text,
        placeholder: hints[current?.request?.type] ?? `Message ${this.agent.name}`,
        oninput: ({ target }) => {
          this.action.failure = "";
          this.#write(target.value, this.#draft.text ? undefined : (current?.request?.id ?? null));
        },
        onkeydown: (event) =>
          event.key === "Enter" && !event.shiftKey && !event.isComposing ? onsubmit(event) : undefined,
        onpaste: (event) => take(event, event.clipboardData),
      }),
      h(
        "div.buttons",
        accepts.length && [
          h("input", {
            id: "files",
            type: "file",
            multiple: true,
            hidden: true,
            accept: accepts.join(),
            onchange: ({ target }) => (this.#attach([...target.files]), (target.value = "")),
          }),
          h("button.quiet", { type: "button", onclick: () => $("files").click() }, "Attach"),
        ],
        current &&
          h(
            "button.cancel",
            { key: current.id, type: "button", onclick: () => onCancel(current) },
            "Cancel task",
          ),
        h("button.primary", { disabled: this.action.isRunning || !this.conversation.order }, "Send"),
      ),
    );
  }
}

const cardOf = (request) => $(`request-${request.id}`);

/** Whether any of it is. */
function isInView(element) {
  const [pane, box] = [$("scroll"), element].map((each) => each?.getBoundingClientRect());
  return Boolean(box) && box.top < pane.bottom && box.bottom > pane.top;
}

/** A message to an open turn says which request it answers, if any, so that it cannot count for another. */
function wordsFor(turn, text) {
  if (turn?.request) return [{ data: { request_id: turn.request.id, text } }];
  return text ? [{ text }, ...(turn ? [{ data: { request_id: "" } }] : [])] : [];
}
