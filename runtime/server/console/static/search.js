// Finds messages. While there is a query, its results stand in for the list of conversations.

import * as api from "./api.js";
import { byId, html } from "./dom.js";

const LIMIT = 30;
const TYPING_PAUSE = 250;
const LEAD_CHARACTERS = 30;

// Starts shortly before the first of the query's words, since a row has room for three lines.
function excerpt(text, query) {
  const lower = text.toLowerCase();
  const places = query.split(/\s+/).map((word) => lower.indexOf(word.toLowerCase()));
  const at = places.find((place) => place >= 0) ?? 0;
  const lead = [...text.slice(0, at)];
  if (lead.length <= 2 * LEAD_CHARACTERS) return text;
  return `…${lead.slice(-LEAD_CHARACTERS).join("")}${text.slice(at)}`;
}

export function startSearch(workspace, nameOf) {
  let timer = null;
  let latest = 0;

  const row = (hit, query) =>
    html(
      "li",
      {},
      html(
        "button",
        { class: "hit", click: () => workspace.open(hit.conversation).goTo(hit) },
        html("small", { class: "muted", dir: "auto" }, nameOf(hit.conversation)),
        html("span", { dir: "auto" }, excerpt(hit.text, query)),
      ),
    );

  async function search() {
    clearTimeout(timer);
    const mine = ++latest;
    const query = byId("query").value.trim();
    const { hits = [], message } = query
      ? await api.search(query, LIMIT).catch((error) => error)
      : {};
    if (mine !== latest) return;
    byId("sidebar").classList.toggle("searching", Boolean(query));
    byId("hits").replaceChildren(...hits.map((hit) => row(hit, query)));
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
