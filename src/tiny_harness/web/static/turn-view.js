// One task as it reads in the chat: what was asked, what was done, what came back.
import { h } from "./dom.js";
import { markdown } from "./markdown.js";
import {
  answerOf, dataOf, hasEnded, isRunning, isWait, needsReply, stateOf, stepsOf, textOf, timelineOf, waitOf,
} from "./task.js";
import { mark, markOf, outcomeOf, unknownWarning } from "./task-view.js";

/** `reply(part)` answers the task's open request; `inspect()` shows the task in the side panel. */
export function turnView(task, { reply, inspect }) {
  const [first, ...later] = (task.history ?? []).filter(
    (message) => message.role === "ROLE_USER" || (dataOf(message) && !isWait(message) && !isOpenRequest(task, message)),
  );
  const steps = stepsOf(timelineOf(task));
  const answer = answerOf(task);
  return [
    first && said(first),
    steps.length && h("ul.steps", steps.map((step) => stepView(task, step))),
    later.map((message) => (message.role === "ROLE_USER" ? said(message) : requestView(message))),
    unknownWarning(steps),
    answer && h("div.answer", markdown(answer)),
    needsReply(task) ? requestView(task.status.message, reply) : ending(task),
    task.id && hasEnded(task) && h("button.quiet.inspect", { onclick: inspect }, "Task details"),
  ].flat().filter(Boolean);
}

const isOpenRequest = (task, message) =>
  needsReply(task) && dataOf(message).request_id === dataOf(task.status.message)?.request_id;

function said(message) {
  const { approved, text } = dataOf(message) ?? {};
  const verdict = approved === undefined ? "" : approved ? "Approved" : "Denied";
  return h("p.said", textOf(message) || [verdict, text].filter(Boolean).join(": "));
}

function stepView(task, step) {
  const label = step.kind === "delegation" ? ["Asked ", h("b", step.name)] : h("code", step.name);
  const item = h("li", mark(outcomeOf(task, step)), h("span", label), h("span.request-text", step.request));
  item.style.setProperty("--depth", step.depth);
  return item;
}

/** A question or an approval, with its buttons while `reply` is given. */
function requestView(message, reply) {
  const { type, request_id, asked_by, tool, text, options = [], arguments: values = {} } = dataOf(message) ?? {};
  const button = (style, label, data) =>
    h(`button${style}`, { onclick: () => reply({ data: { request_id, ...data } }) }, label);
  const approval = type === "approval";
  const body = approval
    ? [
        h("p", h("b", asked_by), " wants to run ", h("code", tool)),
        h("dl", Object.entries(values).sort().map(([name, value]) => [h("dt", exact(name)), h("dd", exact(value))])),
      ]
    : markdown(text ?? textOf(message));
  const buttons = approval
    ? [button(".primary", "Approve", { approved: true }), button("", "Deny", { approved: false })]
    : options.map((option) => button("", option, { text: option }));
  const title = approval ? "Approval" : asked_by ? `Question from ${asked_by}` : "Question";
  return h(
    reply ? "section.request.open" : "section.request",
    { ariaLabel: title },
    h("h2", title),
    body,
    // The rest of an approval's text only spells out the call again.
    approval && h("p.warning", text.split("Approve the call ")[0]),
    reply && buttons.length && h("footer", buttons),
  );
}

/** An argument with its invisible characters spelled out, so that what is approved is what was read. */
function exact(value) {
  const text = typeof value === "string" && value ? value : JSON.stringify(value, null, 2);
  return text.replace(/(?![\n\t])\p{C}/gu, (hidden) => `\\u{${hidden.codePointAt(0).toString(16)}}`);
}

function ending(task) {
  const text = textOf(task.status.message);
  if (waitOf(task) && !task.reconnecting) return h("p.progress", mark(...markOf(task)), text);
  if (isRunning(task)) {
    return h("p.progress", mark("running"), task.reconnecting ? "Reconnecting…" : text || "Working…");
  }
  if (stateOf(task) === "COMPLETED") return null;
  if (stateOf(task) === "CANCELED") return h("p.progress", mark("stopped"), "Canceled");
  return h("p.notice.failure", h("b", "The task failed. "), text);
}
