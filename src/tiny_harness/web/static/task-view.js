// The side panel: a task's plan, its tool calls and delegations on a time axis, and its usage.
import { linkTo, TASKS } from "./address.js";
import { h } from "./dom.js";
import { hasEnded, mark, outcomeOf, standing } from "./marks.js";
import { cost, duration } from "./values.js";

/** The entries of a timeline at every depth, in reading order. `by` is the peer that did it, if any. */
export const flattened = (entries, depth = 0, by = undefined) =>
  entries.flatMap((entry) => [
    { ...entry, depth, by },
    ...flattened(entry.children ?? [], depth + 1, entry.name),
  ]);

export const stepsOf = (turn) => flattened(turn.items.flatMap((item) => item.steps ?? []));

export function unknownWarning(steps) {
  const names = steps.filter((step) => step.outcome === "unknown" && !step.settled).map((step) => step.name);
  const advice = `${names.join(", ")} was interrupted and may have taken effect. Check before you repeat it.`;
  return names.length && h("p.notice.unknown", h("b", "Outcome unknown. "), advice);
}

export function taskView(turn, agent) {
  if (!turn) return h("p.empty", "The plan, tool calls and delegations of a task appear here.");
  const { goal, plan, usage } = turn;
  const steps = stepsOf(turn);
  const tones = { done: "ok", in_progress: outcomeOf(turn, {})[0] };
  const planned = ({ name, state }) => h("li", mark(tones[state] ?? "pending", state), h("bdi", name));
  const fact = (name, value) => value && [h("dt", name), h("dd", value)];
  return [
    h("header", mark(...standing(turn)), h("h2", standing(turn)[1])),
    h("p.goal", { dir: "auto" }, goal),
    plan.length && h("section", { key: "plan" }, h("h3", "Plan"), h("ol.plan", plan.map(planned))),
    steps.length && h("section", { key: "timeline" }, h("h3", "Timeline"), timeline(turn, steps, agent)),
    usage?.input_tokens &&
      h(
        "section",
        { key: "usage" },
        h("h3", "Usage"),
        h(
          "dl",
          fact("Input tokens", usage.input_tokens.toLocaleString()),
          fact("Output tokens", usage.output_tokens.toLocaleString()),
          fact("Cost", cost(usage)),
        ),
      ),
    h("section", h("h3", "Task id"), h("code.id", turn.id)),
    agent.me.value.is_operator && h("a.chain-link", { href: linkTo(TASKS, turn.id) }, "Open the whole chain"),
  ];
}

function timeline(turn, steps, agent) {
  const now = hasEnded(turn) ? turn.at : Date.now() / 1000;
  const endOf = (step) => Math.max(step.started_at, step.ended_at ?? now);
  const start = Math.min(...steps.map((step) => step.started_at));
  const length = Math.max(...steps.map(endOf)) - start || 1;
  const row = (step) => {
    const [tone, word] = outcomeOf(turn, step);
    const seconds = endOf(step) - step.started_at;
    const place = {
      "--depth": step.depth,
      "--from": (step.started_at - start) / length,
      "--share": seconds / length,
    };
    return h(
      "li",
      {
        ...place,
        "data-outcome": tone,
        "data-kind": step.kind,
        title: step.request ?? `Called by ${step.by ?? agent.name}`,
      },
      h(
        "div.line",
        step.kind === "delegation" ? h("b", step.name) : h("code", step.name),
        word !== "done" && h("span.outcome", word),
        h("span.time", duration(seconds)),
      ),
      h("div.track", h("div.bar")),
    );
  };
  return h("ol.timeline", steps.map(row));
}
