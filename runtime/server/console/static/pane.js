// One open conversation, and what its user can do to it. The server holds all its state.

import * as api from "./api.js";
import { Composer } from "./composer.js";
import { ask, html, iconButton } from "./dom.js";
import * as drafts from "./drafts.js";
import { toUpload } from "./files.js";
import { Inspector } from "./inspector.js";
import { titleOf } from "./sidebar.js";
import { Transcript } from "./transcript.js";

const TITLE_CHARACTERS = 60;

const shortened = (text) =>
  [...text.trim().replace(/\s+/g, " ")].slice(0, TITLE_CHARACTERS).join("");

export class Pane {
  #title = null;
  #isSending = false;
  #hasFailedToLoad = false;
  #closed = new AbortController();

  constructor(conversation, { feed, onClose, onFocus, onFork }) {
    Object.assign(this, { conversation, feed, onClose, onFork });
    const { signal } = this.#closed;
    this.heading = html("h2", { dir: "auto" });
    this.notice = html("p", { class: "notice", role: "alert" });
    this.transcript = new Transcript(conversation, {
      feed,
      closed: signal,
      actions: {
        edit: (view) => this.#askToEdit(view),
        regenerate: (view) => this.#regenerate(view),
        fork: (view) => this.#fork(view),
        decide: (view, verb, id) => this.#tries(api.steer(conversation, view.number, verb, { id })),
        focus: () => this.focus(),
        readFile: (id) => api.attachment(conversation, id),
        readTurn: (view) => api.turn(conversation, view.number),
      },
      onChange: () => {
        this.#draw();
        this.inspector.historyChanged();
      },
      onDeleted: () => {
        this.#setTitle(null);
        this.notice.textContent = "This conversation was deleted.";
      },
      onError: (error) => this.#fail(error),
    });
    this.composer = new Composer(conversation, {
      closed: signal,
      onSend: (text, files, id) => this.#send(text, files, id),
      onStop: () => this.#stop(),
      onInput: () => this.inspector.refreshSoon(),
      onRefusal: (why) => (this.notice.textContent = why),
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
    const close = iconButton("close", "Close", onClose);
    const connection = html("p", { class: "notice", role: "status" }, feed.trouble);
    this.element = html(
      "section",
      { class: "pane", focusin: onFocus, pointerdown: onFocus },
      html("header", {}, this.heading, inspect, this.rename, this.remove, close),
      html(
        "div",
        { class: "body" },
        this.transcript.element,
        this.inspector.element,
        html("footer", {}, connection, this.notice, this.composer.element),
      ),
    );
    feed.addEventListener("state", () => (connection.textContent = feed.trouble), { signal });
    feed.addEventListener("ready", () => this.#readTitle(), { signal });
    feed.addEventListener("ready", () => this.#retryLoad(), { signal });
    feed.addEventListener("change", ({ detail }) => this.#onChange(detail), { signal });
    this.transcript.load();
    this.#draw();
  }

  focus() {
    this.composer.input.focus();
  }

  goTo(hit) {
    this.transcript.goTo(hit);
  }

  // The turn goes on at the server.
  close() {
    this.#closed.abort();
    this.element.remove();
  }

  #onChange({ conversation, session }) {
    if (conversation === this.conversation && session) this.#setTitle(session.title);
  }

  async #readTitle() {
    const known = this.#title;
    if (!this.transcript.views.length) return;
    const session = await api.info(this.conversation).catch(() => null);
    if (session && this.#title === known) this.#setTitle(session.title);
  }

  #setTitle(title) {
    this.#title = title;
    this.#draw();
  }

  #draw() {
    // A late answer must not save this pane's draft over that of the pane that came after it.
    if (this.#closed.signal.aborted) return;
    const { views, isLoaded } = this.transcript;
    const isStored = views.length > 0;
    const stored = titleOf({ title: this.#title, conversation: this.conversation });
    const name = isStored ? stored : isLoaded ? "New conversation" : "";
    this.heading.textContent = this.heading.title = this.element.ariaLabel = name;
    this.rename.disabled = this.remove.disabled = !isStored;
    const replying = views.some((view) => view.open);
    const busy = replying || this.#isSending || !isLoaded;
    this.composer.show({ busy, replying, isNew: isLoaded ? !isStored : undefined });
  }

  #fail(error) {
    this.notice.textContent = error.message;
    if (this.transcript.isLoaded) return;
    this.#hasFailedToLoad = true;
    const click = () => this.#retryLoad();
    this.notice.append(html("button", { class: "quiet", click }, "Try again"));
  }

  #retryLoad() {
    if (!this.#hasFailedToLoad) return;
    this.#hasFailedToLoad = false;
    this.notice.textContent = "";
    this.transcript.load();
  }

  // Returns whether the request succeeded, and otherwise shows why not.
  async #tries(request) {
    this.notice.textContent = "";
    const failure = await request.then(
      () => null,
      (error) => error,
    );
    if (failure) this.notice.textContent = failure.message;
    return !failure;
  }

  async #starting(start) {
    if (this.#isSending) return;
    this.#isSending = true;
    this.#draw();
    await this.#tries(start());
    this.#isSending = false;
    this.#draw();
  }

  #send(text, files, id) {
    this.#starting(async () => {
      const attachments = await Promise.all(files.map((file) => toUpload(file.name, file)));
      const { number } = await api.start(this.conversation, { text, attachments }, id);
      drafts.removeSent(this.conversation, text, files);
      this.transcript.expect(number, { text, attachments: [] });
      // Without a title, the conversation is still listed by its id.
      if (number === 1 && !this.#title)
        api
          .insist(() => api.rename(this.conversation, shortened(text) || files[0].name))
          .catch(() => {});
    });
  }

  #regenerate(view) {
    view.regenerationId ??= api.randomId(); // A second click after a lost answer joins the first.
    this.#starting(async () => {
      const { number } = await api.regenerate(this.conversation, view.number, view.regenerationId);
      this.transcript.expect(number, view.question, view.number);
      this.focus();
    });
  }

  #askToEdit(view) {
    const { question } = view;
    const input = html("textarea", { "aria-label": "Question", dir: "auto" }, question.text);
    const note = html("p", { class: "muted" }, "This replaces its reply, and all that follows.");
    const ids = new Map();
    const action = async () => {
      const text = input.value;
      if (!ids.has(text)) ids.set(text, api.randomId());
      const again = async ({ id, name }) =>
        toUpload(name, await api.attachment(this.conversation, id));
      const attachments = await Promise.all(question.attachments.map(again));
      const body = { text, attachments, author: question.author, replace: view.number };
      const { number } = await api.start(this.conversation, body, ids.get(text));
      this.transcript.expect(number, { ...question, text }, view.number);
    };
    ask({ heading: "Edit message", content: [input, note], verb: "Send", action });
  }

  #fork(view) {
    const conversation = `chat-${api.randomId()}`;
    this.#starting(async () => {
      await api.fork(this.conversation, { conversation, before: view.number + 1 });
      await api.rename(conversation, `${shortened(this.heading.textContent)} (fork)`);
      this.onFork(conversation);
    });
  }

  // It is asked for until the server has heard it, however long the network is down.
  async #stop() {
    const view = this.transcript.views.find((each) => each.open);
    if (!view) return;
    await this.#tries(api.insist(() => api.steer(this.conversation, view.number, "cancel")));
    // The feed would have told of the end by now, unless its connection has gone silent.
    if (view.open) this.feed.reconnect();
  }

  #askToRename() {
    const value = this.#title ?? "";
    const input = html("input", { "aria-label": "Title", required: true, maxlength: 1000, value });
    const action = async () => {
      const title = input.value.trim();
      if (!title) throw new Error("Enter a title.");
      await api.rename(this.conversation, title);
      this.#setTitle(title);
    };
    ask({ heading: "Rename conversation", content: [input], verb: "Save", action });
    input.select();
  }

  #askToDelete() {
    const name = html("b", {}, this.heading.textContent);
    const content = [html("p", {}, "All messages of ", name, " will be deleted for good.")];
    const action = async () => {
      await api.remove(this.conversation).catch((error) => {
        if (error.status !== 404) throw error;
      });
      this.onClose();
    };
    ask({ heading: "Delete conversation?", content, verb: "Delete", danger: true, action });
  }
}
