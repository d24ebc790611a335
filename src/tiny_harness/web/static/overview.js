// The agents as a tree, each under those that delegate to it. An arrow runs in the margin, and so crosses no card.
import { linkTo } from "./address.js";
import { h } from "./dom.js";
import { healthDot } from "./marks.js";

export function overview(service) {
  const agents = service.listed;
  const peersOf = (agent) => (agents === service.agents ? agent.delegatesTo : []);
  const called = new Set(agents.flatMap(peersOf));
  const shown = new Set();
  const branch = (id) => {
    const agent = service.find(id);
    if (!agent) return h("li", h("div.card.remote", h("h2", id), h("p", "Runs elsewhere.")));
    if (shown.has(id)) return h("li", card(agent, "Also shown above."));
    shown.add(id);
    const peers = peersOf(agent).map(branch);
    const label = `${agent.name} delegates to`;
    return h("li", card(agent, agent.description), peers.length && h("ul", { "aria-label": label }, peers));
  };
  // An agent that only a cycle leads to comes last.
  const tops = [...agents.filter((agent) => !called.has(agent.id)), ...agents];
  return h(
    "div.page",
    { id: "overview" },
    h("p.lead", "Choose an agent to talk to. An arrow leads to each agent that it delegates to."),
    h(
      "ul.map",
      tops.map(({ id }) => !shown.has(id) && branch(id)),
    ),
  );
}

const card = (agent, text) =>
  h(
    "a.card",
    { href: linkTo(agent.id) },
    h("h2", healthDot(agent), agent.name),
    agent.trouble ? h("p.bad", agent.trouble) : h("p", { dir: "auto" }, text),
  );
