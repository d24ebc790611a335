// One task as it reads in the chat: what was said, asked and done, in order.
import { h } from "./dom.js";
import { fileList } from "./files.js";
import { parse } from "./http.js";
import { hasEnded, mark, outcomeOf, standing } from "./marks.js";
import { personLabel } from "./menu.js";
import { flattened, stepsOf, unknownWarning } from "./task-view.js";
import { asText, data, fields, markdown, moment } from "./values.js";

const VERDICTS = { approved: "Approved", denied: "Denied", answered: "Answered", expired: "Expired" };

/** `chat` is what the turn can do: see `Chat`. */
export function turnView(turn, chat) {
  const files = (list) => fileList(list, chat.agent, ["tasks", turn.id], chat.download);
  const views = {
    said: (item) => h("div.mine", item.text && h("p.said", { dir: item.dir }, item.text), files(item.files)),
    answer: (item) => h("div.answer", markdown(item.markdown)),
    data: (item) => h("div.answer.typed", data(parse(item.text), asText)),
    note: (item) => h("p.note", item.text),
    steps: (item) =>
      h(
        "ul.steps",
        flattened(item.steps).map((step) => stepView(turn, step)),
      ),
    question: (item) => requestView(turn, item, chat),
    approval: (item) => requestView(turn, item, chat),
  };
  return h(
    "article",
    { key: turn.id, "data-state": turn.state, "aria-busy": `${standing(turn)[0] === "running"}` },
    turn.items.map((item) => views[item.kind](item)),
    files(turn.files),
    unknownWarning(stepsOf(turn)),
    ending(turn, chat),
    hasEnded(turn) && h("button.quiet.inspect", { onclick: chat.inspect }, "Task details"),
  );
}

function stepView(turn, step) {
  const [tone, word] = outcomeOf(turn, step);
  return h(
    "li",
    { "--depth": step.depth },
    mark(tone, word),
    h("span", step.kind === "delegation" ? ["Asked ", h("b", step.name)] : h("code", step.name)),
    step.outcome && word !== "done"
      ? h("span.outcome", { "data-outcome": tone }, word)
      : h("bdi.request-text", step.request),
  );
}

/** A question or an approval: with its buttons while it is open, and then with how it ended. */
function requestView(turn, request, chat) {
  const isOpen = turn.request?.id === request.id;
  const isApproval = request.kind === "approval";
  const button = (style, label, reply) =>
    h(`button${style}`, { dir: "auto", disabled: !chat.canReply, onclick: () => chat.reply(reply) }, label);
  const buttons = isApproval
    ? [button(".primary", "Approve", { approved: true }), button("", "Deny", { approved: false })]
    : request.options.map((option) => button("", option, { text: option }));
  const title = isApproval ? "Approval" : `Question from ${request.asked_by}`;
  // A peer's request can be decided at that peer, which this agent is not told.
  const closed = ["CANCELED", "FAILED"].includes(turn.state)
    ? "No longer open"
    : `Decided elsewhere, or withdrawn${isApproval ? ". Shown as it was asked." : ""}`;
  const edited = request.edited ? ", with changes" : "";
  return h(
    "section.request",
    { key: request.id, id: `request-${request.id}`, "data-open": isOpen, "aria-label": title },
    h("h2", title),
    isApproval
      ? [
          h("p", h("b", request.asked_by), " wants to run ", h("code", request.tool)),
          fields(request.edited ?? request.arguments ?? {}),
        ]
      : markdown(request.markdown),
    request.warning && h("p.warning", request.warning),
    isOpen
      ? buttons.length && h("footer", buttons)
      : h("p.verdict", (VERDICTS[request.verdict] ?? closed) + edited),
  );
}

function ending(turn, { approver, become }) {
  const [tone, label] = standing(turn);
  if (turn.waiting) {
    const offer = turn.waiting.reason === "approval" && approver;
    return [
      h("p.progress", mark(tone, label), waitText(turn.waiting)),
      offer && h("button.offer", { onclick: () => become(approver) }, `Decide as ${personLabel(approver)}`),
    ];
  }
  if (tone === "running") return h("p.progress", mark(tone, label), h("bdi", turn.progress || "Working…"));
  if (tone === "stopped") return h("p.progress", mark(tone, label), label);
  return tone === "error" && h("p.notice.failure", h("b", `${label}. `), h("bdi", turn.ending));
}

function waitText({ reason, until, note }) {
  const why = note ? ` (${note})` : "";
  if (reason === "time")
    return `Sleeps${until ? ` until ${moment(until)}` : ""}${why}. A message wakes it sooner.`;
  const what = reason === "approval" ? "an approver's decision" : "an answer from outside";
  return `Waits for ${what}${why}${until ? `, until ${moment(until)} at the latest` : ""}. It then goes on by itself.`;
}
