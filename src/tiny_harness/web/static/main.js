// Starts the console and routes it: #/ is the overview, #/<agent> a new chat, #/<agent>/<context> a past one.
import { checkHealth, discover, identity, setIdentity } from "./a2a.js";
import { Chat } from "./chat.js";
import { $, h, when } from "./dom.js";
import { healthDot, linkTo, overview } from "./overview.js";
import { detailsOf, needsReply, waitOf } from "./task.js";
import { mark, markOf } from "./task-view.js";

const HEALTH_INTERVAL_MS = 15_000;

let service = { agents: [] };
let chat;
let listings = 0;

function showProblem(problem) {
  $("problem").hidden = false;
  $("problem").textContent = problem.message;
  if ([401, 403].includes(problem.status)) askIdentity(`The host refused the request: ${problem.message}`);
}

async function attempt(action) {
  $("problem").hidden = true;
  await action().catch(showProblem);
}

function askIdentity(reason) {
  const { participant, token } = $("sign-in").querySelector("form").elements;
  participant.value = identity.participant;
  token.value = identity.token;
  Object.assign($("sign-in-reason"), { hidden: !reason, textContent: reason });
  $("sign-in").showModal();
}

async function start() {
  $("participant").textContent = identity.participant;
  service = await discover();
  route();
  await refreshHealth();
}

function route() {
  const [id, contextId] = location.hash.split("/").slice(1).map(decodeURIComponent);
  const { agents, supervised } = service;
  const agent = supervised ? agents.find((candidate) => candidate.id === id) : agents[0];
  chat?.close();
  chat = undefined;
  for (const name of ["chat", "task", "past", "new", "open-task"]) $(name).hidden = !agent;
  $("overview").hidden = Boolean(agent);
  $("problem").hidden = true;
  $("title").textContent = agent?.name ?? "Agents";
  document.title = `${$("title").textContent} · tiny-harness`;
  if (agent) {
    chat = new Chat(agent, contextId || undefined, { attempt, onProblem: showProblem, onProgress });
    $("new").href = linkTo(agent.id);
    $("conversation-list").replaceChildren();
    listConversations();
    if (matchMedia("(pointer: fine)").matches) $("draft").focus();
  }
  drawAgents();
}

function onProgress() {
  const { agent, contextId } = chat.conversation;
  if (contextId) history.replaceState(null, "", linkTo(agent.id, contextId));
  listConversations();
}

const navLink = (href, current, ...content) =>
  h("li", h("a", { href, ariaCurrent: current ? "page" : null }, content));

function drawAgents() {
  const link = (agent) => navLink(linkTo(agent.id), agent === chat?.agent, healthDot(agent), h("span", agent.name));
  $("agent-list").replaceChildren(...service.agents.map(link));
  if (!chat) $("overview").replaceChildren(...overview(service.agents));
}

async function refreshHealth() {
  const health = () => JSON.stringify(service.agents.map((agent) => agent.trouble));
  const before = health();
  await checkHealth(service);
  if (health() !== before) drawAgents();
}

/** What a conversation waits for, or else when it last changed. */
function standing(turns) {
  if (turns.some(needsReply)) return mark("waiting", "needs your reply");
  const waiting = turns.find(waitOf);
  return waiting ? mark(...markOf(waiting)) : h("time", when(turns[0].status.timestamp));
}

/** Lists a page of tasks after `newer`, grouped by conversation. A failure leaves the list as it was. */
async function listConversations(newer = [], pageToken = undefined) {
  const listing = ++listings;
  const { agent, conversation } = chat;
  const page = await agent.call("ListTasks", { pageSize: 100, historyLength: 0, pageToken }).catch((problem) => {
    if (!problem.passing) showProblem(problem);
  });
  if (!page || listing !== listings) return;
  const tasks = [...newer, ...(page.tasks ?? [])];
  const links = [...Map.groupBy(tasks, (task) => task.contextId)].map(([contextId, turns]) =>
    navLink(
      linkTo(agent.id, contextId),
      contextId === conversation.contextId,
      h("span", detailsOf(turns.at(-1)).goal || "Untitled"),
      standing(turns),
    ),
  );
  $("conversation-list").replaceChildren(...(links.length ? links : [h("li.empty", "None yet")]));
  $("older").hidden = !page.nextPageToken;
  $("older").onclick = () => listConversations(tasks, page.nextPageToken);
}

$("menu").onclick = ({ target }) => target.closest("a") && $("menu").hidePopover();
$("identity").onclick = () => askIdentity("");
$("sign-in-close").onclick = () => $("sign-in").close();
$("sign-in").onsubmit = ({ target: { elements } }) => {
  // Another participant cannot see the open conversation.
  if (chat && elements.participant.value !== identity.participant) history.replaceState(null, "", $("new").href);
  setIdentity(elements.participant.value, elements.token.value.trim());
  attempt(start);
};
addEventListener("hashchange", route);
setInterval(() => document.hidden || refreshHealth(), HEALTH_INTERVAL_MS);
attempt(start);
