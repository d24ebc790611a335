// The words and the marks that stand for states and outcomes.
import { h } from "./dom.js";

const STATES = {
  SUBMITTED: ["running", "Starting"],
  WORKING: ["running", "Working"],
  INPUT_REQUIRED: ["waiting", "Needs a reply"],
  AUTH_REQUIRED: ["waiting", "Waiting for an approver"],
  COMPLETED: ["ok", "Completed"],
  FAILED: ["error", "Failed"],
  REJECTED: ["error", "Rejected"],
  CANCELED: ["stopped", "Canceled"],
};
const WAITS = { callback: ["waiting", "Waiting for an answer from outside"], time: ["waiting", "Sleeping"] };
const OUTCOMES = { ok: "done", error: "failed", denied: "denied", unknown: "outcome unknown" };
const CAUSES = { not_run: "did not run", stopped: "stopped" };

export const hasEnded = ({ state }) => ["COMPLETED", "FAILED", "CANCELED", "REJECTED"].includes(state);

/** The tone and the label of a task. */
export const standing = ({ state, waiting }) => WAITS[waiting?.reason ?? waiting] ?? STATES[state];

/** The tone and the label of a call of that task. */
export function outcomeOf(task, { outcome, settled, cause }) {
  if (settled)
    return settled === "ok" ? ["ok", "found to have happened"] : ["stopped", "found not to have happened"];
  if (cause) return ["stopped", CAUSES[cause]];
  if (outcome) return [outcome, OUTCOMES[outcome]];
  const tone = hasEnded(task) ? "stopped" : standing(task)[0];
  return [tone, tone];
}

export const mark = (tone, label) =>
  h("span.mark", { role: "img", "aria-label": label, title: label, "data-outcome": tone });

export function healthDot({ trouble }) {
  const [style, label] = trouble
    ? [".down", "unavailable"]
    : trouble === ""
      ? [".up", "healthy"]
      : ["", "checking"];
  return h(`span.dot${style}`, { role: "img", "aria-label": label, title: trouble || label });
}
