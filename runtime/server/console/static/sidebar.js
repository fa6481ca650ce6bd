// The list of conversations, the most recently active first.

import * as api from "./api.js";
import { byId, html, iconButton } from "./dom.js";

const PAGE = 50;

function when(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], today ? { timeStyle: "short" } : { dateStyle: "medium" });
}

export class Sidebar {
  #sessions = new Map();
  #pages = 1;
  #latest = 0;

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
    const mine = ++this.#latest;
    const sessions = [];
    try {
      for (let page = 0; page < this.#pages; page++)
        sessions.push(...(await api.sessions(PAGE, page * PAGE)));
    } catch (error) {
      byId("sessions-note").textContent = error.message;
      return;
    }
    if (mine !== this.#latest) return;
    byId("sessions-note").textContent = sessions.length ? "" : "No conversations yet.";
    byId("more").hidden = sessions.length < this.#pages * PAGE;
    const fresh = new Map(sessions.map((session) => [session.conversation, session]));
    // Drawing the same list again would only take away the keyboard's focus.
    if (JSON.stringify([...fresh]) === JSON.stringify([...this.#sessions])) return;
    this.#sessions = fresh;
    this.draw();
  }

  nameOf(conversation) {
    return this.#sessions.get(conversation)?.title ?? conversation;
  }

  draw() {
    for (const pane of this.workspace.panes) {
      const title = this.#sessions.get(pane.conversation)?.title;
      if (title) pane.title = title;
    }
    byId("sessions").replaceChildren(
      ...[...this.#sessions.values()].map((session) => this.#row(session)),
    );
  }

  #row({ conversation, title, turns, updated_at }) {
    const { workspace } = this;
    const name = title ?? conversation;
    const isOpen = workspace.panes.some((pane) => pane.conversation === conversation);
    return html(
      "li",
      { class: isOpen && "open" },
      html(
        "button",
        {
          class: "session",
          "aria-current": isOpen && "true",
          click: () => workspace.open(conversation),
        },
        html("span", { dir: "auto" }, name),
        html(
          "small",
          { class: "muted" },
          `${turns} ${turns === 1 ? "turn" : "turns"} · ${when(updated_at)}`,
        ),
      ),
      iconButton("beside", `Open beside: ${name}`, () => workspace.open(conversation, true)),
    );
  }
}
