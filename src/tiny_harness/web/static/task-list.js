// The operator's page: the tasks of all agents, with filters and counts.
import { linkTo, rename, TASKS } from "./address.js";
import { h } from "./dom.js";
import { json, ROOT, withQuery } from "./http.js";
import { Live } from "./live.js";
import { mark, standing } from "./marks.js";
import { when } from "./values.js";

const INTERVAL_MS = 3000;
const PAGE = 50;
const TROUBLES = {
  unknown: "Outcome unknown",
  failed: "Task failed",
  error: "Call failed",
  denied: "Call denied",
};
const COUNTED = {
  state: {
    SUBMITTED: "Starting",
    WORKING: "Working",
    INPUT_REQUIRED: "Needs a reply",
    AUTH_REQUIRED: "Needs an approver",
    COMPLETED: "Completed",
    FAILED: "Failed",
    REJECTED: "Rejected",
    CANCELED: "Canceled",
  },
  outcome: TROUBLES,
  waiting: { question: "An answer", approval: "An approval", callback: "A callback", time: "A time" },
};
const HEADINGS = { state: "State", outcome: "Trouble", waiting: "Waits for" };
const PERIODS = { "": "Any time", "1h": "Last hour", "1d": "Last day", "7d": "Last week" };

export const operatorUrl = (...path) =>
  new URL(["operator", ...path].map(encodeURIComponent).join("/"), ROOT);

export class TaskList {
  title = "All tasks";

  constructor(service, query, signal) {
    Object.assign(this, { service, query: Object.fromEntries(query), user: query.get("user") ?? "" });
    this.live = new Live(
      signal,
      (round) => this.#read(round),
      () => INTERVAL_MS,
    );
  }

  get problem() {
    return this.live.problem;
  }

  async #read(signal) {
    const { agent, user, since } = this.query;
    const [page, counts] = await Promise.all([
      json(withQuery(operatorUrl("tasks"), { ...this.query, limit: PAGE }), { signal }),
      json(withQuery(operatorUrl("counts"), { agent, user, since }), { signal }),
    ]);
    return { ...page, counts };
  }

  #filter(change) {
    this.query = { ...this.query, after: "", ...change };
    rename(linkTo(TASKS) + withQuery(new URL(ROOT), this.query).search);
    this.live.refresh();
    document.querySelector(".tasks").scrollTo(0, 0);
  }

  view() {
    const { tasks, counts, next, unsearched = {} } = this.live.value ?? {};
    const missing = Object.keys(unsearched).join(", ");
    return h(
      "div.page.tasks",
      this.#filters(),
      counts && Object.keys(COUNTED).map((name) => this.#counts(name, counts[name])),
      missing && h("p.notice.unknown", `The tasks of ${missing} are missing, as they cannot be reached.`),
      tasks &&
        (tasks.length
          ? h(
              "ul.rows",
              { "aria-label": "Tasks" },
              tasks.map((task) => this.#row(task)),
            )
          : h("p.empty", "No task matches.")),
      h(
        "div.buttons",
        this.query.after && h("button", { key: "newest", onclick: () => this.#filter({}) }, "Newest"),
        next && h("button", { onclick: () => this.#filter({ after: next }) }, "Older"),
      ),
    );
  }

  #filters() {
    const choice = (name, label, options) =>
      h(
        "select",
        {
          key: name,
          "aria-label": label,
          value: this.query[name] ?? "",
          onchange: ({ target }) => this.#filter({ [name]: target.value }),
        },
        Object.entries(options).map(([value, text]) => h("option", { value }, text)),
      );
    const agents = this.service.agents
      .filter(({ me }) => me.value?.is_operator)
      .map(({ id, name }) => [id, name]);
    return h(
      "div.filters",
      this.service.isSupervised &&
        choice("agent", "Agent", Object.fromEntries([["", "All agents"], ...agents])),
      choice("since", "Changed", PERIODS),
      h("input", {
        type: "search",
        "aria-label": "User",
        placeholder: "User id, then Enter",
        value: this.user,
        oninput: ({ target }) => {
          this.user = target.value;
          if (!this.user) this.#filter({ user: "" });
        },
        onchange: () => this.#filter({ user: this.user.trim() }),
      }),
    );
  }

  #counts(name, counts) {
    const chips = Object.entries(COUNTED[name]).map(([value, label]) => {
      const isOn = this.query[name] === value;
      const onclick = () => this.#filter({ [name]: isOn ? "" : value });
      return (
        (counts[value] || isOn) &&
        h(
          "button.chip",
          { key: value, "aria-pressed": `${isOn}`, onclick },
          label,
          " ",
          h("b", counts[value].toLocaleString()),
        )
      );
    });
    return (
      chips.some(Boolean) &&
      h(
        "div.chips",
        { key: name, role: "group", "aria-label": HEADINGS[name] },
        h("span", HEADINGS[name]),
        chips,
      )
    );
  }

  #row(task) {
    const [tone, label] = standing(task);
    const facts = [
      this.service.nameOf(task.agent),
      task.user || "anonymous",
      label,
      task.retried_as && "retried",
    ];
    return h(
      "li",
      { key: task.id },
      h(
        "a",
        { href: linkTo(TASKS, task.id) },
        mark(tone, label),
        h(
          "div",
          h("p.goal", { dir: "auto" }, task.goal),
          h(
            "small",
            facts.filter(Boolean).map((fact) => h("bdi", fact)),
            task.outcomes
              .filter((each) => each !== "failed")
              .map((each) => h("span.outcome", { "data-outcome": each }, TROUBLES[each])),
          ),
        ),
        when(task.updated_at),
      ),
    );
  }
}
