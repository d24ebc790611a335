// The menu: the agents, the staff's pages, the open page's own list, and who you are.
import { address, INBOX, linkTo, TASKS } from "./address.js";
import { h } from "./dom.js";
import { healthDot } from "./marks.js";

export const navLink = (href, isCurrent, ...content) =>
  h("li", { key: href }, h("a", { href, "aria-current": isCurrent && "page" }, content));

export const personLabel = ({ id, roles }) => (roles.length ? `${id} (${roles.join(", ")})` : id);

export function menu(service, current, page, shell) {
  const { answers, me, demoPeople } = service;
  const [first] = address().path ?? [];
  const waiting = answers.reduce((sum, each) => sum + each.approvals, 0);
  const staff = [
    (waiting || first === INBOX || answers.some((each) => each.is_approver)) &&
      navLink(
        linkTo(INBOX),
        first === INBOX,
        h("span", "Approvals"),
        waiting && h("b.count", waiting < 100 ? `${waiting}` : "99+"),
      ),
    answers.some((each) => each.is_operator) &&
      navLink(linkTo(TASKS), first === TASKS, h("span", "All tasks")),
  ].filter(Boolean);
  const agentLink = (agent) =>
    navLink(linkTo(agent.id), agent === current, healthDot(agent), h("span", agent.name));
  const person = (one) =>
    h(
      "button",
      { key: one.id, "aria-pressed": `${one.id === me?.id}`, onclick: () => shell.become(one) },
      personLabel(one),
    );
  // A link to the open page changes no address, and must close the drawer all the same.
  return h(
    "div.menu",
    { onclick: ({ target }) => target.closest("a") && shell.showDrawer() },
    h(
      "a.brand",
      { href: linkTo() },
      h("img", { src: "icon.svg", alt: "", width: 22, height: 22 }),
      "tiny-harness",
    ),
    staff.length && h("ul.staff", staff),
    h("section.agents", h("h2", "Agents"), h("ul", { id: "agent-list" }, service.listed.map(agentLink))),
    page.list?.(),
    h(
      "footer",
      demoPeople.length &&
        h(
          "div.people",
          { role: "group", "aria-label": "Try it as" },
          h("h2", "Try it as"),
          demoPeople.map(person),
        ),
      h(
        "button.quiet",
        { id: "identity", onclick: shell.changeIdentity },
        h("span", "You are"),
        " ",
        h("b", { dir: "auto" }, me ? (me.id ?? "not signed in") : "…"),
      ),
    ),
  );
}
