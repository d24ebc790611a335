// The caller's conversations with one agent, in the menu.
import { linkTo } from "./address.js";
import { h } from "./dom.js";
import { json, withQuery } from "./http.js";
import { kept } from "./identity.js";
import { Live } from "./live.js";
import { mark, standing } from "./marks.js";
import { navLink } from "./menu.js";
import { when } from "./values.js";

const PAGE = 50;
const MAX_LISTED = 2000;
const INTERVAL_MS = 4000;
const TYPING_MS = 200;

export class ConversationList {
  #typing;

  constructor(agent, signal) {
    // Kept, so that opening one of the conversations leaves the list as it was.
    this.memory = kept(agent.me.value.id, "list", agent.id);
    Object.assign(this, { agent, query: this.memory.get() ?? { search: "", limit: PAGE } });
    const read = (round) =>
      json(withQuery(agent.at("console", "conversations"), this.query), { signal: round });
    this.live = new Live(signal, read, () => INTERVAL_MS);
  }

  refresh() {
    this.live.refresh();
  }

  #ask(query, delay = 0) {
    this.memory.set(Object.assign(this.query, query));
    clearTimeout(this.#typing);
    this.#typing = setTimeout(() => this.refresh(), delay);
  }

  view(currentId) {
    const { conversations, has_more } = this.live.value ?? {};
    const { search, limit } = this.query;
    const link = (each) =>
      navLink(
        linkTo(this.agent.id, each.id),
        each.id === currentId,
        h("span", { dir: "auto", title: each.title }, each.title || "Untitled"),
        each.state === "COMPLETED" ? when(each.at) : mark(...standing(each)),
      );
    const empty = conversations
      ? search
        ? "No match"
        : "None yet"
      : this.live.problem
        ? "Unavailable"
        : "Loading…";
    return h(
      "section.past",
      h("h2", "Conversations"),
      h("input", {
        type: "search",
        placeholder: "Search",
        "aria-label": "Search conversations",
        maxlength: 200,
        value: search,
        oninput: ({ target }) => this.#ask({ search: target.value, limit: PAGE }, TYPING_MS),
      }),
      h(
        "ul",
        { id: "conversation-list" },
        conversations?.length ? conversations.map(link) : h("li.empty", empty),
      ),
      has_more &&
        limit < MAX_LISTED &&
        h("button.quiet", { onclick: () => this.#ask({ limit: limit + PAGE }) }, "Show older"),
    );
  }
}
