// One open conversation. The server holds all its state, so a reload only has to ask again.

import * as api from "./api.js";
import { Composer } from "./composer.js";
import { ask, html, iconButton } from "./dom.js";
import { Inspector } from "./inspector.js";
import { TurnView } from "./turn.js";

const PAGE_TURNS = 20;
const MAX_PAGE_TURNS = 200;
const TITLE_CHARACTERS = 60;
const NEAR_END = 16;

function toViews(messages) {
  const turns = new Map();
  for (const message of messages)
    turns.set(message.turn, [...(turns.get(message.turn) ?? []), message]);
  return [...turns.values()].map(TurnView.fromMessages);
}

export class Pane {
  #views = [];
  #title = null;
  #pinned = true;
  #paging;
  #closed = new AbortController();

  constructor(conversation, { onChange, onClose, onFocus }) {
    this.conversation = conversation;
    this.onChange = onChange;
    this.onClose = onClose;
    this.heading = html("h2", { dir: "auto" });
    this.older = html(
      "button",
      { class: "quiet older", hidden: true, click: () => this.#page(() => this.#loadOlder()) },
      "Show older messages",
    );
    this.turns = html("div", { role: "log" });
    this.empty = html(
      "div",
      { class: "empty", hidden: true },
      html("h3", {}, "Start a conversation"),
      html("p", { class: "muted" }, "It remembers what you say here, and nothing from any other."),
    );
    this.scroller = html(
      "div",
      { class: "transcript", tabindex: 0 },
      this.older,
      this.turns,
      this.empty,
    );
    this.#keepAtEnd();
    this.notice = html("p", { class: "notice", role: "alert" });
    this.composer = new Composer(conversation, {
      onSend: (text, id) => this.#send(text, id),
      onStop: () => this.#stop(),
      onInput: () => this.inspector.refreshSoon(),
    });
    this.inspector = new Inspector(conversation, () => this.composer.input.value);
    const inspect = iconButton(
      "inspect",
      "Inspect the prompt",
      () => (inspect.ariaPressed = this.inspector.toggle()),
    );
    inspect.ariaPressed = false;
    this.rename = iconButton("rename", "Rename", () => this.#askToRename());
    this.remove = iconButton("delete", "Delete", () => this.#askToDelete());
    this.element = html(
      "section",
      { class: "pane", focusin: onFocus, pointerdown: onFocus },
      html(
        "header",
        {},
        this.heading,
        inspect,
        this.rename,
        this.remove,
        iconButton("close", "Close", onClose),
      ),
      html(
        "div",
        { class: "body" },
        this.scroller,
        this.inspector.element,
        html("footer", {}, this.notice, this.composer.element),
      ),
    );
    this.#draw();
    this.#paging = this.#load();
  }

  set title(title) {
    this.#title = title;
    this.#draw();
  }

  focus() {
    this.composer.input.focus();
  }

  // Scrolls to a search's hit, and marks it.
  goTo(hit) {
    this.#page(async () => {
      const isNewer = hit.turn > (this.#views.at(-1)?.number ?? 0);
      if (isNewer && !this.#views.some((each) => each.open)) await this.#load();
      for (let gap; !this.#closed.signal.aborted && (gap = this.#views[0]?.number - hit.turn) > 0;)
        if (!(await this.#loadOlder(Math.min(gap + 1, MAX_PAGE_TURNS)))) return;
      const found = this.#views.find((each) => each.number === hit.turn)?.find(hit);
      if (!found) return void (this.notice.textContent ||= "That message was not found.");
      this.turns.querySelector(".found")?.classList.remove("found");
      found.classList.add("found");
      this.#pinned = false;
      found.scrollIntoView({ block: "center" });
    });
  }

  // One at a time, so that no page is added twice.
  #page(work) {
    this.#paging = this.#paging.then(work);
  }

  // The turn goes on at the server.
  close() {
    this.#closed.abort();
    this.element.remove();
  }

  // The latest text stays in view as things grow or shrink, unless the reader has scrolled up.
  #keepAtEnd() {
    const { scroller } = this;
    let last = 0;
    scroller.onscroll = () => {
      const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;
      if (atEnd || scroller.scrollTop < last) this.#pinned = atEnd;
      last = scroller.scrollTop;
    };
    const sizes = new ResizeObserver(() => {
      if (this.#pinned) scroller.scrollTop = scroller.scrollHeight;
    });
    sizes.observe(scroller);
    sizes.observe(this.turns);
    this.#closed.signal.addEventListener("abort", () => sizes.disconnect());
  }

  #draw() {
    const stored = this.#views.length > 0;
    const name = this.#title ?? (stored ? this.conversation : "New conversation");
    this.heading.textContent = this.heading.title = this.element.ariaLabel = name;
    this.rename.disabled = this.remove.disabled = !stored;
    this.older.hidden = !stored || this.#views[0].number === 1;
  }

  #show(views) {
    this.#views = views;
    this.turns.replaceChildren(...views.map((view) => view.element));
    this.empty.hidden = views.length > 0;
    this.#draw();
    this.#pinned = true;
  }

  #fail(error) {
    const retry = html("button", { class: "quiet", click: () => this.#load() }, "Try again");
    this.notice.replaceChildren(error.message, retry);
    this.composer.show({ busy: true, replying: false });
  }

  async #load() {
    this.notice.textContent = "";
    try {
      this.#show(toViews(await api.messages(this.conversation, PAGE_TURNS)));
    } catch (error) {
      return this.#fail(error);
    }
    this.#followOpenTurns();
  }

  // Returns whether there were any.
  async #loadOlder(turns = PAGE_TURNS) {
    this.older.disabled = true;
    let views = [];
    try {
      views = toViews(await api.messages(this.conversation, turns, this.#views[0].number));
      const fromEnd = this.scroller.scrollHeight - this.scroller.scrollTop;
      this.#views.unshift(...views);
      this.turns.prepend(...views.map((view) => view.element));
      this.#draw();
      this.scroller.scrollTop = this.scroller.scrollHeight - fromEnd;
    } catch (error) {
      this.notice.textContent = error.message;
    }
    this.older.disabled = false;
    return views.length > 0;
  }

  async #send(text, requestId) {
    this.notice.textContent = "";
    this.composer.show({ busy: true, replying: false });
    let number;
    try {
      number = await api.start(this.conversation, text, requestId);
    } catch (error) {
      this.notice.textContent = error.message;
      return this.composer.show({ busy: false, replying: false });
    }
    this.composer.sent(text);
    this.#name(number, text);
    // Another client has changed the conversation since it was loaded.
    if (number !== (this.#views.at(-1)?.number ?? 0) + 1) return this.#load();
    const view = new TurnView(number);
    view.question(text);
    view.begin();
    this.#show([...this.#views, view]);
    await this.#followOpenTurns();
  }

  async #name(number, text) {
    if (number === 1) {
      this.title = [...text.trim().replace(/\s+/g, " ")].slice(0, TITLE_CHARACTERS).join("");
      // Without a title, the conversation is still listed by its id.
      await api.rename(this.conversation, this.#title).catch(() => {});
    }
    this.onChange();
  }

  // One stream at a time: a browser has only six connections to a server.
  async #followOpenTurns() {
    const { signal } = this.#closed;
    const onConnection = (up) =>
      (this.notice.textContent = up ? "" : "The connection was lost. Reconnecting…");
    for (let view; !signal.aborted && (view = this.#views.find((each) => each.open));) {
      this.composer.show({ busy: true, replying: true });
      try {
        for await (const event of api.follow(
          this.conversation,
          view.number,
          signal,
          onConnection,
        ))
          view.apply(event);
      } catch (error) {
        return this.#fail(error);
      }
    }
    this.composer.show({ busy: false, replying: false });
    this.inspector.refresh();
  }

  async #stop() {
    const view = this.#views.find((each) => each.open);
    if (view)
      await api
        .cancel(this.conversation, view.number)
        .catch((error) => (this.notice.textContent = error.message));
  }

  #askToRename() {
    const input = html("input", {
      "aria-label": "Title",
      required: true,
      maxlength: 1000,
      value: this.#title ?? "",
    });
    const action = async () => {
      await api.rename(this.conversation, input.value);
      this.title = input.value;
      this.onChange();
    };
    ask({ heading: "Rename conversation", content: input, verb: "Save", action });
    input.select();
  }

  #askToDelete() {
    const content = html(
      "p",
      {},
      "All messages of ",
      html("b", {}, this.heading.textContent),
      " will be deleted for good.",
    );
    const action = async () => {
      await api.remove(this.conversation).catch((error) => {
        if (error.status !== 404) throw error;
      });
      this.onClose();
      this.onChange();
    };
    ask({ heading: "Delete conversation?", content, verb: "Delete", danger: true, action });
  }
}
