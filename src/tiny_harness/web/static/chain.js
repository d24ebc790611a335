// The operator's page for one task: its whole chain as a tree, and what can be done about it.
import { linkTo, TASKS } from "./address.js";
import { h } from "./dom.js";
import { fileList } from "./files.js";
import { json, parse, withQuery } from "./http.js";
import { Action, Live, redraw } from "./live.js";
import { hasEnded, mark, outcomeOf, standing } from "./marks.js";
import { operatorUrl } from "./task-list.js";
import { asText, data, duration, exact, fields, moment, spent } from "./values.js";

const INTERVAL_MS = 2000;
const FILE = "tiny-harness/file";

export class Chain {
  title = "Task";
  #action = new Action();
  /** What a button is about to do, until it is confirmed: `key` says where to ask. */
  #pending;

  constructor(service, id, signal) {
    Object.assign(this, { service, id });
    const read = (round) => json(withQuery(operatorUrl("tasks", id), { tree: true }), { signal: round });
    this.live = new Live(signal, read, () => INTERVAL_MS);
  }

  get problem() {
    return this.live.problem?.status === 404 ? undefined : this.live.problem;
  }

  actions() {
    return h("a.button.quiet", { href: linkTo(TASKS) }, "All tasks");
  }

  view() {
    const { value, problem } = this.live;
    const absent =
      problem?.status === 404
        ? "There is no such task. It may have been deleted."
        : problem
          ? ""
          : "Loading…";
    return h(
      "div.page.chain",
      this.#action.failure && h("p.notice.failure", { role: "alert" }, this.#action.failure),
      value ? this.#task(value) : h("p.empty", absent),
    );
  }

  /** The button that had the focus is gone. */
  drawn() {
    if (!this.#pending || this.#pending.hasFocus) return;
    this.#pending.hasFocus = true;
    document.querySelector(".confirm")?.focus();
  }

  #task(shown) {
    const parts = shown.task.status.message?.parts ?? [];
    const task = { state: shown.state, waiting: parts.find((part) => part.data?.type === "waiting")?.data };
    const [tone, label] = standing(task);
    const calls = [...shown.calls];
    const entry = ({ kind, text, calls: made, usage }) => [
      text &&
        kind !== "result" &&
        h(
          "p.entry",
          h("b", { user: "Message", reply: "Model", summary: "Summary" }[kind]),
          " ",
          h("bdi", text),
        ),
      made && calls.splice(0, made.length).map((call) => this.#call(shown, task, call, usage)),
    ];
    const facts = [
      label,
      shown.user ? `for ${shown.user.id}` : "anonymous",
      moment(shown.started_at),
      spent(shown.usage),
    ];
    const agent = this.service.find(shown.agent);
    return [
      h(
        "section.node",
        {
          key: shown.id,
          "aria-label": `Task of ${shown.agent}`,
          "aria-current": shown.id === this.id && "true",
        },
        h(
          "header",
          mark(tone, label),
          h("h2", this.service.nameOf(shown.agent)),
          shown.retry_of && h("span.tag", "retry"),
        ),
        h(
          "small",
          facts.filter(Boolean).map((fact) => h("bdi", fact)),
          h("code.id", shown.id),
        ),
        shown.transcript.map(entry),
        agent && fileList(filesOf(shown.task), agent, ["tasks", shown.id], this.#action),
        shown.status &&
          tone !== "ok" &&
          h(tone === "error" ? "p.notice.failure" : "p.note", { dir: "auto" }, shown.status),
        shown.audit.filter((each) => each.call === null).map(audited),
        !hasEnded(task) &&
          this.#confirmed(
            ["tasks", shown.id, "cancel"],
            [
              {
                label: "Cancel task",
                question: "Cancel this task, and those that it has delegated? Calls that have run stay done.",
              },
            ],
          ),
        tone === "error" &&
          !shown.retried_as &&
          this.#confirmed(
            ["tasks", shown.id, "retry"],
            [
              {
                label: "Retry",
                question: "Start this task again? Calls that have already run are not repeated unasked.",
              },
            ],
          ),
      ),
      shown.retry && this.#task(shown.retry),
    ];
  }

  #call(shown, task, call, usage) {
    const [tone, word] = outcomeOf(task, call);
    const child = call.sub_task;
    const fact = (name, view) => view && h("div.fact", { key: name }, h("h3", name), view);
    const hasBound = Object.keys(call.bound).length;
    const costs = [
      spent(usage) && `The model's step that made it: ${spent(usage)}.`,
      child?.shown && spent(child.shown.usage) && `Its sub-task: ${spent(child.shown.usage)}.`,
    ];
    const settlement = (happened, label, outcome) => ({
      label,
      body: { happened },
      takesResult: true,
      question: `Record that ${call.tool} ${outcome} Check with the other system first.`,
    });
    return h(
      "div.call",
      { key: call.number },
      h(
        "details",
        { open: tone === "unknown" },
        h(
          "summary",
          mark(tone, word),
          h("code", call.tool),
          h("span.outcome", { "data-outcome": tone }, call.reused ? "result of an earlier try" : word),
          call.ended_at && h("span.time", duration(call.ended_at - call.started_at)),
        ),
        fact("Arguments", written(call.arguments)),
        fact("Changed by an approver to", call.edited && fields(call.edited)),
        fact("Filled in", hasBound && fields(call.bound)),
        fact("Result", call.result && written(call.result, asText)),
        fact("Known later", call.late_result && written(call.late_result, asText)),
        fact("Cost", h("p", costs.filter(Boolean).join(" ") || "The model reported no usage.")),
        fact("Idempotency key", call.outcome === "unknown" && h("code.id", call.key)),
        shown.audit.filter((each) => each.call === call.number).map(audited),
        tone === "unknown" &&
          this.#confirmed(
            ["tasks", shown.id, "calls", call.number, "settle"],
            [
              settlement(true, "It happened", "took effect?"),
              settlement(
                false,
                "It did not happen",
                "had no effect? It can then be made again without a warning.",
              ),
            ],
          ),
      ),
      child &&
        (child.shown
          ? this.#task(child.shown)
          : h("p.note", `Its task at ${child.agent} is out of reach. It was last seen ${child.state}.`)),
    );
  }

  /** Buttons that each ask once more, and then post to that path. */
  #confirmed(path, choices) {
    const key = path.join("/");
    const pending = this.#pending?.key === key && this.#pending;
    const ask = (choice) => () => ((this.#pending = choice && { ...choice, key, result: "" }), redraw());
    if (!pending)
      return h(
        "div.buttons",
        { key },
        choices.map((choice) => h("button", { onclick: ask(choice) }, choice.label)),
      );
    const post = () =>
      this.#action.run(async () => {
        const body = { ...pending.body, ...(pending.takesResult && { result: pending.result }) };
        await json(operatorUrl(...path), { body }).finally(() => this.live.refresh());
        this.#pending = undefined;
      });
    // The question takes the place of the button, so that a double click confirms nothing.
    return h(
      "div.confirm",
      { key, tabindex: -1, role: "group", "aria-label": pending.label },
      h("p", pending.question),
      pending.takesResult &&
        h("input", {
          "aria-label": "What you found",
          placeholder: "What you found (the model reads it)",
          value: pending.result,
          oninput: ({ target }) => (pending.result = target.value),
        }),
      h(
        "div.buttons",
        h("button.primary", { disabled: this.#action.isRunning, onclick: post }, "Confirm"),
        h("button", { onclick: ask(undefined) }, "Back"),
      ),
    );
  }
}

/** Arguments or a result: as data if it is JSON, and without the tags that only the model needs. */
function written(text, show = exact) {
  const bare = text.replace(/<untrusted_data>\n|\n<\/untrusted_data>/g, "");
  try {
    return data(parse(bare), show);
  } catch {
    return data(bare, show);
  }
}

function audited({ event, by, via, text, at, happened, approvers }) {
  const what = event === "settled" ? `settled as ${happened ? "happened" : "not happened"}` : event;
  const who = by
    ? ` by ${exact(by)}`
    : via === "check"
      ? " by its check"
      : approvers && event === "requested"
        ? ` of ${approvers.join(", ")}`
        : "";
  return h(
    "p.audit",
    h("time", moment(at)),
    " ",
    what[0].toUpperCase() + what.slice(1),
    who,
    text && event !== "retried" && [": ", h("bdi", text)],
  );
}

/** The stored files of an A2A task: those that were sent to it, and those that it returned. */
const filesOf = ({ history = [], artifacts = [] }) =>
  [...history, ...artifacts]
    .flatMap(({ parts }) => parts)
    .filter((part) => part.metadata?.[FILE])
    .map((part) => ({ ...part.metadata[FILE], name: part.filename }));
