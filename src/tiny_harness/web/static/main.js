// The frame: which page is open, for whom, and the menu and the panel beside it.
import { address, INBOX, linkTo, TASKS } from "./address.js";
import { Chain } from "./chain.js";
import { Chat } from "./chat.js";
import { $, h, render } from "./dom.js";
import { setIdentity } from "./identity.js";
import { Inbox } from "./inbox.js";
import { changes, redraw } from "./live.js";
import { menu } from "./menu.js";
import { overview } from "./overview.js";
import { Service } from "./service.js";
import { askIdentity, refusalOf } from "./sign-in.js";
import { TaskList } from "./task-list.js";

const WIDE = { menu: matchMedia("(width >= 760px)"), task: matchMedia("(width >= 1120px)") };

let session, service, hasAsked, drawer, frame;
let visits = 0;
let open = {};
/** Where each of the demo's people was last. */
const places = new Map();

/** What a page can ask of the frame. */
const shell = {
  changeIdentity: () => askIdentity(service, begin),

  become({ id, roles }) {
    places.set(service.me?.id, location.hash);
    const hash = roles.length
      ? linkTo(INBOX)
      : (places.get(id) ?? (open.agent ? linkTo(open.agent.id) : linkTo()));
    begin({ participant: id, roles: roles.join(", ") }, hash);
  },

  showDrawer(name) {
    const opener = drawer && $(`open-${drawer}`);
    drawer = name && !WIDE[name].matches ? name : undefined;
    draw();
    (name ? $(name) : opener)?.focus();
  },
};

/** Starts afresh, so that nothing of the last identity stays on the screen or on its way. */
function begin(identity, hash) {
  session?.abort();
  if (identity) {
    setIdentity(identity);
    // Somebody else cannot see the open conversation. After a first sign-in, the address still holds.
    hash ??= open.agent && open.who ? linkTo(open.agent.id) : undefined;
    if (hash) history.pushState(null, "", hash);
  }
  session = new AbortController();
  service = new Service(session.signal);
  hasAsked = false;
  visit();
}

function visit() {
  visits++;
  drawer = undefined;
  draw();
}

/** A page has `title` and `view()`, and may have `problem`, `actions()`, `list()`, `panel()` and `drawn()`. */
function pageAt({ path, query }, agent, signal) {
  const notice = (title, text) => ({ title, view: () => h("div.page", h("p.empty", text)) });
  const [first, second, more] = path ?? [];
  if (service.isSupervised === undefined) return notice("", "Loading…");
  if (refusalOf(service)) return notice("Sign in", "");
  if (!path || more) return notice("Not found", "There is nothing at this address.");
  if (first === INBOX) return new Inbox(service, signal);
  if (first === TASKS)
    return second ? new Chain(service, second, signal) : new TaskList(service, query, signal);
  if (!agent && first)
    return notice("Not found", `There is no agent "${first}" here. It may have been removed.`);
  if (!agent) return { title: "Agents", view: () => overview(service) };
  if (!agent.me.value) return notice(agent.name, "Loading…");
  return new Chat(service, agent, second, shell, signal);
}

/** The page is made again whenever its address, its agent or the person that it is for changes. */
function currentPage() {
  const at = address();
  const agent = at.path?.[0]?.startsWith("~") ? undefined : service.find(at.path?.[0]);
  const me = agent ? agent.me.value : service.me;
  const key = JSON.stringify([visits, service.isSupervised, Boolean(refusalOf(service)), me && [me.id]]);
  if (key !== open.key || agent !== open.agent) {
    open.closed?.abort();
    const closed = new AbortController();
    open = { key, agent, closed, who: me?.id, page: pageAt(at, agent, closed.signal) };
  }
  return open.page;
}

function banner(page) {
  const refusal = refusalOf(service);
  const problem = service.problem ?? open.agent?.me.problem ?? page.problem;
  if (refusal) return [refusal, " ", h("button", { onclick: shell.changeIdentity }, "Sign in")];
  if (problem?.status === 302)
    return [problem.message, " ", h("a", { href: problem.url, target: "_blank" }, "Sign in")];
  return problem && [problem.message, problem.passing && " Reconnecting…"];
}

function draw() {
  cancelAnimationFrame(frame);
  frame = undefined;
  const page = currentPage();
  const problem = banner(page);
  const opener = (name, label) =>
    h("button.quiet", { id: `open-${name}`, onclick: () => shell.showDrawer(name) }, label);
  const side = (name) => ({
    id: name,
    tabindex: -1,
    "data-open": drawer === name,
    inert: Boolean(drawer) && drawer !== name,
  });
  document.title = [page.title, "tiny-harness"].filter(Boolean).join(" · ");
  render(
    $("app"),
    [
      h("nav", { ...side("menu"), "aria-label": "Menu" }, menu(service, open.agent, page, shell)),
      h(
        "main",
        { key: open.key, inert: Boolean(drawer) },
        h(
          "header",
          opener("menu", "Menu"),
          h("h1", page.title),
          page.actions?.(),
          page.panel && opener("task", "Task"),
        ),
        problem && h("p.banner", { role: "alert" }, problem),
        page.view(),
      ),
      page.panel && h("aside", { ...side("task"), "aria-label": "Task" }, page.panel()),
      // It takes the tap that closes a drawer, which must never reach a button underneath.
      h("div", { id: "scrim", "data-open": Boolean(drawer), onclick: () => shell.showDrawer() }),
    ].filter(Boolean),
  );
  page.drawn?.();
  if (refusalOf(service) && !hasAsked) {
    hasAsked = true;
    shell.changeIdentity();
  }
}

changes.addEventListener("change", () => (frame ??= requestAnimationFrame(draw)));
addEventListener("hashchange", visit);
addEventListener("keydown", ({ key }) => key === "Escape" && drawer && shell.showDrawer());
// A key that is held down is one press. Otherwise it would page through a request, and then approve it.
addEventListener(
  "keydown",
  (event) => {
    if (!(event.repeat && event.key === "Enter" && !event.shiftKey)) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
for (const query of Object.values(WIDE)) query.onchange = () => shell.showDrawer();
setInterval(redraw, 1000); // Durations and expiries move on.
begin();
