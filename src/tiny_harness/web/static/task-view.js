// The side panel: a task's plan, its tool calls and delegations on a time axis, and its usage.
import { duration, h } from "./dom.js";
import { detailsOf, hasEnded, needsReply, stateOf, stepsOf, timelineOf, waitOf } from "./task.js";

const STATES = {
  SUBMITTED: ["running", "Starting"],
  WORKING: ["running", "Working"],
  INPUT_REQUIRED: ["waiting", "Needs your reply"],
  AUTH_REQUIRED: ["waiting", "Needs your reply"],
  COMPLETED: ["ok", "Completed"],
  FAILED: ["error", "Failed"],
  REJECTED: ["error", "Rejected"],
  CANCELED: ["stopped", "Canceled"],
};
const OUTCOMES = { ok: "done", error: "failed", unknown: "outcome unknown" };

const wordFor = (outcome) => OUTCOMES[outcome] ?? outcome;
export const stateLabel = (task) => markOf(task)[1];

/** The outcome and the label that stand for the task's state. */
export function markOf(task) {
  const wait = waitOf(task);
  if (!wait) return STATES[stateOf(task)];
  return ["waiting", wait.reason === "approval" ? "Waiting for an approver" : "Waiting"];
}

export function mark(outcome, label = wordFor(outcome)) {
  const element = h("span.mark", { role: "img", ariaLabel: label, title: label });
  element.dataset.outcome = outcome;
  return element;
}

export const outcomeOf = (task, step) =>
  step.outcome ?? (hasEnded(task) ? "stopped" : needsReply(task) || waitOf(task) ? "waiting" : "running");

export function unknownWarning(steps) {
  const names = steps.filter((step) => step.outcome === "unknown").map((step) => step.name);
  if (!names.length) return null;
  const advice = `${names.join(", ")} was interrupted and may have taken effect. Check before you repeat it.`;
  return h("p.notice.unknown", h("b", "Outcome unknown. "), advice);
}

export function taskView(task, agent) {
  if (!task?.id) return [h("p.empty", "The plan, tool calls and delegations of a task appear here.")];
  const { goal, plan, usage } = detailsOf(task);
  const steps = stepsOf(timelineOf(task));
  const marks = { done: "ok", in_progress: outcomeOf(task, {}) };
  const planned = ({ name, state }) => h("li", mark(marks[state] ?? "pending", state), name);
  const fact = (name, value) => [h("dt", name), h("dd", value)];
  return [
    h("header", mark(...markOf(task)), h("h2", stateLabel(task))),
    h("p.goal", goal),
    plan?.steps?.length && h("section", h("h3", "Plan"), h("ol.plan", plan.steps.map(planned))),
    steps.length && h("section", h("h3", "Timeline"), timeline(task, steps, agent)),
    usage?.input_tokens && h("section", h("h3", "Usage"), h("dl",
      fact("Input tokens", usage.input_tokens.toLocaleString()),
      fact("Output tokens", usage.output_tokens.toLocaleString()),
    )),
    h("section", h("h3", "Task id"), h("code.id", task.id)),
  ].filter(Boolean);
}

function timeline(task, steps, agent) {
  const now = (hasEnded(task) ? Date.parse(task.status.timestamp) : Date.now()) / 1000;
  const endOf = (step) => Math.max(step.started_at, step.ended_at ?? now);
  const start = Math.min(...steps.map((step) => step.started_at));
  const length = Math.max(...steps.map(endOf)) - start || 1;
  const row = (step) => {
    const outcome = outcomeOf(task, step);
    const seconds = endOf(step) - step.started_at;
    const item = h("li",
      h("div.line",
        step.kind === "delegation" ? h("b", step.name) : h("code", step.name),
        outcome !== "ok" && h("span.outcome", wordFor(outcome)),
        h("span.time", duration(seconds)),
      ),
      h("div.track", h("div.bar")),
    );
    item.title = step.request ?? `Called by ${step.by ?? agent.name}`;
    Object.assign(item.dataset, { outcome, kind: step.kind });
    item.style.setProperty("--depth", step.depth);
    item.style.setProperty("--from", (step.started_at - start) / length);
    item.style.setProperty("--share", seconds / length);
    return item;
  };
  return h("ol.timeline", steps.map(row));
}
