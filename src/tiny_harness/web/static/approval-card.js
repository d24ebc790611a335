// One request in the inbox: the exact call, what may be changed in it, and the decision.
import { linkTo, TASKS } from "./address.js";
import { h } from "./dom.js";
import { fileList } from "./files.js";
import { json, parse, Problem } from "./http.js";
import { held } from "./identity.js";
import { Action, READING_MS, redraw } from "./live.js";
import { asText, duration, exact, fields, moment, secondsUntil } from "./values.js";

const MAX_REASON = 2000;

const kindOf = (value) => (JSON.isRawJSON?.(value) ? "number" : Array.isArray(value) ? "list" : typeof value);

export class ApprovalCard {
  isOpen = true;
  #action = new Action();
  /** It outlives the page, so that a look at the chain loses no edit. */
  #form;
  #outcome = "";
  #wasRead = false;

  constructor(agent, approval) {
    Object.assign(this, { agent, approval });
    const memory = held(agent.me.value?.id, "decision", approval.id);
    memory.set((this.#form = memory.get() ?? { typed: new Map(), reason: "" }));
    setTimeout(() => ((this.#wasRead = true), redraw()), READING_MS);
  }

  get #edits() {
    return [...this.#form.typed].filter(([name, text]) => text !== asText(this.approval.arguments[name]));
  }

  /** An edit must be what it replaces. "1,000" is not guessed at. */
  #edited(name, text) {
    const before = this.approval.arguments[name];
    if (typeof before === "string") return this.approval.only_lower.includes(name) ? text.trim() : text;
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
      const edits = approved ? this.#edits.map(([name, text]) => [name, this.#edited(name, text)]) : [];
      const changed = edits.length ? { ...this.approval.arguments, ...Object.fromEntries(edits) } : undefined;
      const body = { approved, arguments: changed, text: this.#form.reason.trim() || undefined };
      try {
        await json(this.agent.at("approvals", this.approval.id), { body });
        this.#outcome = approved
          ? changed
            ? "You approved it, with changes."
            : "You approved it."
          : "You denied it.";
        this.hasEdited = Boolean(changed);
      } catch (problem) {
        if (problem.passing)
          throw new Problem(`${problem.message} Your decision may not have arrived. Try again.`);
        if (problem.status !== 409) throw problem;
        this.#outcome = problem.message;
      }
      this.agent.me.refresh();
    });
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
    const closed =
      this.#outcome ||
      (!this.isOpen && (left <= 0 ? "It has expired." : "It was decided or withdrawn elsewhere."));
    const disabled = Boolean(closed) || this.#action.isRunning;
    const value = (shown, name) => {
      if (!editable.includes(name)) return exact(shown);
      const text = (!closed || this.hasEdited ? this.#form.typed.get(name) : undefined) ?? asText(shown);
      const oninput = ({ target }) => (this.#form.typed.set(name, target.value), redraw());
      const isPlain = text === asText(shown) && (!text || exact(shown) === text);
      return [
        h("textarea", { rows: 1, "aria-label": name, value: text, disabled, oninput }),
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
      { key: id, "data-open": !closed, "aria-label": `Approval of ${tool}` },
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
        value: this.#form.reason,
        disabled,
        oninput: ({ target }) => (this.#form.reason = target.value),
      }),
      h(
        "footer",
        closed
          ? h("p.verdict", { role: "status" }, closed)
          : [
              button(".primary", this.#edits.length ? "Approve with changes" : "Approve", true),
              button("", "Deny", false),
            ],
      ),
      h(
        "p.fine",
        expires_at &&
          h(
            "span",
            { title: moment(expires_at) },
            closed ? "" : left > 0 ? `Expires in ${duration(left)}` : "Expired",
          ),
        this.agent.me.value?.is_operator && h("a", { href: linkTo(TASKS, task_id) }, "Open the whole chain"),
      ),
      !closed && this.#action.failure && h("p.notice.failure", { role: "alert" }, this.#action.failure),
    );
  }
}
