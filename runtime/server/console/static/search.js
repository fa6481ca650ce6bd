// Finds messages. While there is a query, its results stand in for the list of conversations.

import * as api from "./api.js";
import { byId, html } from "./dom.js";
import { longestMatch, marked, patternOf } from "./marks.js";
import { nameOf } from "./sidebar.js";

const LIMIT = 30;
const TYPING_PAUSE = 250;
// A row has room for three lines, and a line for some fifteen wide characters.
const LEAD_CHARACTERS = 16;

function excerpt({ text, matches }) {
  const pattern = patternOf(matches);
  const at = longestMatch(text, pattern);
  const lead = [...text.slice(0, at)];
  if (lead.length <= 1.5 * LEAD_CHARACTERS) return marked(text, pattern);
  return marked(`…${lead.slice(-LEAD_CHARACTERS).join("")}${text.slice(at)}`, pattern);
}

async function withNames({ hits }) {
  const conversations = [...new Set(hits.map((hit) => hit.conversation))];
  const named = async (conversation) => [conversation, await nameOf(conversation)];
  return { hits, names: new Map(await Promise.all(conversations.map(named))) };
}

export function startSearch(workspace) {
  let timer = null;
  let latest = 0;
  let shown = null;

  const row = (hit, name) =>
    html(
      "li",
      {},
      html(
        "button",
        { class: "hit", click: () => workspace.open(hit.conversation).goTo(hit) },
        html("small", { class: "muted", dir: "auto" }, name),
        html("span", { dir: "auto" }, ...excerpt(hit)),
      ),
    );

  async function search() {
    clearTimeout(timer);
    const mine = ++latest;
    const query = byId("query").value.trim();
    const found = query ? api.search(query, LIMIT).then(withNames) : Promise.resolve({});
    const { hits = [], names, message } = await found.catch((error) => error);
    const state = JSON.stringify([query, hits, [...(names ?? [])], message]);
    // Drawing the same rows again would only take away a click or the focus.
    if (mine !== latest || state === shown) return;
    shown = state;
    byId("sidebar").classList.toggle("searching", Boolean(query));
    byId("hits").replaceChildren(...hits.map((hit) => row(hit, names.get(hit.conversation))));
    byId("hits-note").textContent = message ?? (query && !hits.length ? "No message matches." : "");
  }

  byId("query").oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(search, TYPING_PAUSE);
  };
  byId("search").onsubmit = (event) => {
    event.preventDefault();
    search();
  };
  return search;
}
