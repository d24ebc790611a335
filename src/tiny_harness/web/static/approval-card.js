// One request in the inbox: the exact call, what may be changed in it, and the decision.
import { linkTo, TASKS } from "./address.js";
import { $, h } from "./dom.js";
import { fileList } from "./files.js";
import { json, parse, Problem } from "./http.js";
import { kept } from "./identity.js";
import { Action, READING_MS, redraw } from "./live.js";
import { asText, duration, exact, fields, moment, secondsUntil } from "./values.js";

const MAX_REASON = 2000;
const MAX_QUOTED = 30;
const DIGITS = /^\d+(\.\d+)?$/;

const kindOf = (value) => (JSON.isRawJSON?.(value) ? "number" : Array.isArray(value) ? "list" : typeof value);

function described({ approved, edits }) {
  const short = (text) => (text.length > MAX_QUOTED ? `${text.slice(0, MAX_QUOTED)}…` : text);
  const changes = edits.map(([name, text]) => `${exact(name)} ${short(exact(text))}`).join(", ");
  return approved ? `your approval ${changes ? `with ${changes}` : "as asked"}` : "your denial";
}

export class ApprovalCard {
  isServed = true;
  #isOpen = true;
  #action = new Action();
  /** What is typed outlives the page, so that neither a look at the chain nor a reload loses it. */
  #kept;
  #typed;
  #reason;
  #outcome = "";
  /** Our decision, once it has counted. A decision is its `approved`, and its `edits` as names and texts. */
  #counted;
  /** Our decisions that got no answer. Any one of them may have counted. */
  #unanswered;
  #mayHaveExpired;
  #openHeight = 0;
  #wasRead = false;

  constructor(agent, approval) {
    Object.assign(this, { agent, approval });
    this.#kept = kept(agent.me.value?.id, "decision", approval.id);
    const { typed, reason = "", unanswered = [] } = this.#kept.get() ?? {};
    [this.#typed, this.#reason, this.#unanswered] = [new Map(typed), reason, unanswered];
    setTimeout(() => ((this.#wasRead = true), redraw()), READING_MS);
  }

  #keep() {
    this.#kept.set({ typed: [...this.#typed], reason: this.#reason, unanswered: this.#unanswered });
    redraw();
  }

  /** Spaces around a value are a slip, unless the call has them too. */
  get #edits() {
    return [...this.#typed].flatMap(([name, typed]) => {
      const before = asText(this.approval.arguments[name]);
      const text = before === before.trim() ? typed.trim() : typed;
      return text === before ? [] : [[name, text]];
    });
  }

  /** An edit must be what it replaces. "1,000" is not guessed at. */
  #edited(name, text) {
    const before = this.approval.arguments[name];
    if (typeof before === "string") {
      if (text || !DIGITS.test(before)) return text;
      throw new Problem(`Write ${name} as a plain number, such as ${before}. Nothing was decided.`);
    }
    try {
      const value = parse(text);
      if (before === null || (value !== null && kindOf(value) === kindOf(before))) return value;
    } catch {
      // Said below.
    }
    const wanted =
      kindOf(before) === "number" ? "a plain number, such as 1234.5" : `JSON like ${asText(before)}`;
    throw new Problem(`Write ${name} as ${wanted}. Nothing was decided.`);
  }

  #decide(approved) {
    this.#action.run(async () => {
      const texts = approved ? this.#edits : [];
      const edits = texts.map(([name, text]) => [name, this.#edited(name, text)]);
      const changed = edits.length ? { ...this.approval.arguments, ...Object.fromEntries(edits) } : undefined;
      const body = { approved, arguments: changed, text: this.#reason.trim() || undefined };
      // Kept before it is sent, as the page may be left before the answer comes.
      const [decision, earlier] = [{ approved, edits: texts }, this.#unanswered];
      this.#unanswered = [...earlier, decision];
      this.#keep();
      try {
        await json(this.agent.at("approvals", this.approval.id), { body });
        this.#outcome = approved
          ? changed
            ? "You approved it, with changes."
            : "You approved it."
          : "You denied it.";
        [this.#counted, this.#unanswered] = [decision, []];
        this.#kept.forget();
      } catch (problem) {
        if (problem.passing && problem.status !== 429)
          throw new Problem(`${problem.message} Your decision may not have arrived. Try again.`);
        this.#unanswered = earlier;
        this.#keep();
        if (problem.status !== 409) throw problem;
        this.#outcome = problem.message;
      }
      this.agent.me.refresh();
    });
  }

  /** How it ended, or nothing while it is open. */
  get #ending() {
    // The list may learn of our own decision before its answer comes.
    if ((this.#isOpen || this.#action.isRunning) && !this.#outcome) return "";
    if (this.#unanswered.length) {
      const sent = [...new Set(this.#unanswered.map(described))].join(" or ");
      return `${this.#outcome || "It is closed."} You got no answer to ${sent}, which may have counted.`;
    }
    if (this.#outcome) return this.#outcome;
    if (!this.isServed) return "Its agent is not served here now, so it cannot be decided.";
    return this.#mayHaveExpired
      ? "It has expired, unless it was decided elsewhere first."
      : "It was decided or withdrawn elsewhere.";
  }

  /** Takes whether the agent still lists the request. What left the list in time has not expired. */
  noteListed(isListed) {
    const { expires_at } = this.approval;
    if (this.#isOpen) this.#mayHaveExpired = expires_at && secondsUntil(expires_at) <= 0;
    this.#isOpen = isListed;
  }

  /** A closed card keeps this height. If it shrank, the next one's Approve could come under the pointer. */
  drawn() {
    if (this.#ending || this.#action.isRunning) return;
    this.#openHeight = $(`request-${this.approval.id}`).getBoundingClientRect().height;
  }

  view() {
    const {
      id,
      task_id,
      tool,
      user,
      editable,
      only_lower,
      warning,
      asked_at,
      expires_at,
      arguments: values,
    } = this.approval;
    const left = expires_at ? secondsUntil(expires_at) : Infinity;
    const closed = this.#ending;
    const sent = (this.#counted ? [this.#counted] : this.#unanswered).map(({ edits }) => new Map(edits));
    const isUnused = ([name, text]) => closed && sent.every((edits) => edits.get(name) !== text);
    const unused = new Map(this.#edits.filter(isUnused));
    const caveat = this.#edits.length ? "What was decided is not shown" : "Shown as it was asked";
    const disabled = Boolean(closed) || this.#action.isRunning;
    const value = (shown, name) => {
      if (!editable.includes(name)) return exact(shown);
      const text = this.#typed.get(name) ?? asText(shown);
      const oninput = ({ target }) => (this.#typed.set(name, target.value), this.#keep());
      const isPlain = text === asText(shown) && (!text || exact(shown) === text);
      return [
        h("textarea", {
          rows: 1,
          "aria-label": name,
          "data-unused": unused.has(name),
          value: text,
          disabled,
          oninput,
        }),
        only_lower.includes(name) && h("small", "May only be lowered. "),
        !isPlain && h("small", "Asked for: ", exact(shown)),
      ];
    };
    const button = (style, label, approved) =>
      h(
        `button${style}`,
        { disabled: disabled || !this.#wasRead, onclick: () => this.#decide(approved) },
        label,
      );
    return h(
      "section.request",
      {
        key: id,
        id: `request-${id}`,
        "data-open": !closed,
        "aria-label": `Approval of ${tool}`,
        "--least": `${disabled ? this.#openHeight : 0}px`,
      },
      h("h2", "Asked ", moment(asked_at), user && [" for ", h("bdi", exact(user))]),
      h("p", h("b", this.agent.name), " wants to run ", h("code", tool)),
      fields(values, value),
      fileList(this.approval.files, this.agent, ["approvals", id], this.#action, Boolean(closed)),
      warning && h("p.warning", warning),
      h("input", {
        "aria-label": "Reason",
        placeholder: "Reason (the agent may read it)",
        maxlength: MAX_REASON,
        dir: "auto",
        value: this.#reason,
        disabled,
        oninput: ({ target }) => ((this.#reason = target.value), this.#keep()),
      }),
      h(
        "footer",
        closed
          ? h("p.verdict", { role: "status" }, closed, unused.size && " This tab's edit was not used.")
          : [
              button(".primary", this.#edits.length ? "Approve with changes" : "Approve", true),
              button("", "Deny", false),
            ],
      ),
      h(
        "p.fine",
        closed
          ? h("span", editable.length && !this.#counted && caveat)
          : expires_at &&
              h("span", { title: moment(expires_at) }, left > 0 ? `Expires in ${duration(left)}` : "Expired"),
        this.agent.me.value?.is_operator && h("a", { href: linkTo(TASKS, task_id) }, "Open the whole chain"),
      ),
      !closed && this.#action.failure && h("p.notice.failure", { role: "alert" }, this.#action.failure),
    );
  }
}
