// The list of conversations, the most recently active first.

import * as api from "./api.js";
import { byId, html, iconButton } from "./dom.js";

const PAGE = 50;

let listed = new Map();

export const titleOf = ({ title, conversation }) => title?.trim() || conversation;

export const nameOf = async (conversation) =>
  titleOf(
    listed.get(conversation) ?? (await api.info(conversation).catch(() => ({ conversation }))),
  );

function when(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], today ? { timeStyle: "short" } : { dateStyle: "medium" });
}

export class Sidebar {
  #pages = 1;
  // The changes that have come since the list that is on its way was asked for.
  #meanwhile = null;

  constructor(workspace) {
    this.workspace = workspace;
    byId("new").onclick = () => workspace.openNew();
    byId("new").after(
      iconButton("beside", "New conversation beside", () => workspace.openNew(true)),
    );
    byId("more").onclick = () => {
      this.#pages += 1;
      this.refresh();
    };
  }

  async refresh() {
    const changes = (this.#meanwhile = []);
    const sessions = [];
    try {
      for (let page = 0; page < this.#pages; page++)
        sessions.push(...(await api.sessions(PAGE, page * PAGE)));
    } catch (error) {
      byId("sessions-note").textContent = error.message;
      return;
    }
    if (changes !== this.#meanwhile) return;
    this.#meanwhile = null;
    byId("more").hidden = sessions.length < this.#pages * PAGE;
    listed = new Map(sessions.map((session) => [session.conversation, session]));
    this.#change(changes);
  }

  apply(change) {
    if (change.kind === "reset") return this.refresh();
    this.#meanwhile?.push(change);
    this.#change([change]);
  }

  #change(changes) {
    for (const { conversation, session } of changes) {
      if (session) listed.set(conversation, session);
      else listed.delete(conversation);
    }
    byId("sessions-note").textContent = listed.size ? "" : "No conversations yet.";
    this.draw();
  }

  // Rows are changed in place, so that a live update takes away no click and no focus.
  draw() {
    const list = byId("sessions");
    const focused = document.activeElement;
    const old = new Map([...list.children].map((row) => [row.dataset.conversation, row]));
    const newestFirst = (a, b) => new Date(b.updated_at) - new Date(a.updated_at);
    const rows = [...listed.values()].sort(newestFirst).map((session) => {
      const row = old.get(session.conversation) ?? this.#row(session.conversation);
      this.#fill(row, session);
      return row;
    });
    for (const [conversation, row] of old) if (!listed.has(conversation)) row.remove();
    rows.forEach(
      (row, at) => list.children[at] === row || list.insertBefore(row, list.children[at]),
    );
    // A row that moves loses the focus.
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  }

  #row(conversation) {
    const { workspace } = this;
    return html(
      "li",
      { "data-conversation": conversation },
      html(
        "button",
        { class: "session", click: () => workspace.open(conversation) },
        html("span", { dir: "auto" }),
        html("small", { class: "muted" }),
      ),
      iconButton("beside", "", () => workspace.open(conversation, true)),
    );
  }

  #fill(row, session) {
    const { conversation, turns, updated_at } = session;
    const isOpen = this.workspace.panes.some((pane) => pane.conversation === conversation);
    const state = JSON.stringify([session, isOpen]);
    if (row.dataset.state === state) return;
    row.dataset.state = state;
    const [open, beside] = row.children;
    const [name, details] = open.children;
    row.classList.toggle("open", isOpen);
    open.ariaCurrent = isOpen ? "true" : null;
    name.textContent = titleOf(session);
    details.textContent = `${turns} ${turns === 1 ? "turn" : "turns"} · ${when(updated_at)}`;
    beside.title = beside.ariaLabel = `Open beside: ${name.textContent}`;
  }
}
