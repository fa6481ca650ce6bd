// The panes that are open side by side. The address lists them, so a reload restores them.

import { randomId } from "./api.js";
import { address, byId } from "./dom.js";
import * as drafts from "./drafts.js";
import { Pane } from "./pane.js";

const MAX_PANES = 4;

export class Workspace {
  panes = [];
  #active = null;

  constructor(feed, onLayout) {
    this.feed = feed;
    this.onLayout = onLayout;
  }

  restore() {
    const conversations = address().getAll("c").filter(Boolean);
    for (const pane of this.panes.splice(0)) pane.close();
    for (const conversation of conversations) this.open(conversation.toLowerCase(), true);
    if (!conversations.length) this.openNew();
  }

  // A new conversation is in no list, so this is the way back to one that has a draft.
  openNew(beside = false) {
    const isOpen = (conversation) => this.panes.some((pane) => pane.conversation === conversation);
    const begun = drafts.ofNewConversations().find((conversation) => !isOpen(conversation));
    this.open(begun ?? `chat-${randomId()}`, beside);
  }

  // It takes the active pane's place, unless it is to go `beside` it and there is room.
  open(conversation, beside = false) {
    let pane = this.panes.find((each) => each.conversation === conversation);
    if (!pane) {
      pane = new Pane(conversation, {
        feed: this.feed,
        onFork: (fork) => this.open(fork, true),
        onClose: () => this.#close(pane),
        onFocus: () => this.#activate(pane),
      });
      if (!this.panes.length || (beside && this.panes.length < MAX_PANES)) {
        byId("panes").append(pane.element);
        this.panes.push(pane);
      } else {
        this.#active.element.after(pane.element);
        this.panes.splice(this.panes.indexOf(this.#active), 1, pane)[0].close();
      }
    }
    this.#settle(pane);
    return pane;
  }

  #close(pane) {
    this.panes = this.panes.filter((each) => each !== pane);
    pane.close();
    if (this.panes.length) this.#settle(this.panes.at(-1));
    else this.openNew();
  }

  #activate(pane) {
    this.#active = pane;
    for (const each of this.panes) each.element.classList.toggle("active", each === pane);
  }

  #settle(pane) {
    const now = address();
    now.delete("c");
    for (const each of this.panes) now.append("c", each.conversation);
    history.replaceState(null, "", `#${now}`);
    this.#activate(pane);
    this.onLayout();
    pane.focus();
  }
}
