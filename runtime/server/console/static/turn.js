// One turn of a transcript. Stored messages and live events draw the same thing.

import { copyButton, html, iconButton, revealed } from "./dom.js";
import { save, thumbnail } from "./files.js";
import { Markdown } from "./markdown.js";

const OPEN = ["queued", "running", "waiting"];
const ENDINGS = {
  cancelled: "Stopped.",
  interrupted: "The server stopped before this reply was complete.",
  length: "The reply was cut off at the token limit.",
  content_filter: "The model's provider cut this reply off.",
};

// `actions` has `edit`, `regenerate`, `fork`, `decide`, `focus`, `readFile` and `readTurn`.
export class TurnView {
  status = "queued";
  // The user's message, if the turn has one.
  question = null;
  // Each message that can be searched: its `role`, `text` and `element`.
  #said = [];
  #tools = new Map();
  #text = null;
  #reasoning = null;
  #attempt;
  // The element of each call that waits, by its id.
  #requests = new Map();
  #waiting = html("div", { class: "waiting", role: "status" });

  constructor(number, actions) {
    this.number = number;
    this.actions = actions;
    this.element = html("article", { class: "turn", "aria-busy": "true" });
  }

  // An open turn shows only its question here: the rest comes from its events.
  static fromMessages(messages, actions) {
    const { turn, status, error, finish_reason } = messages[0];
    const view = new TurnView(turn, actions);
    for (const message of messages) {
      if (message.role === "user") view.ask(message);
      else if (!OPEN.includes(status)) view.#stored(message);
    }
    if (OPEN.includes(status)) return view;
    const ending = view.#end({ status, error: { message: error }, reply: { finish_reason } });
    // The history does not say why.
    if (status === "failed")
      actions.readTurn(view).then(
        ({ error }) => error && (ending.textContent = error.message),
        () => {},
      );
    return view;
  }

  get open() {
    return OPEN.includes(this.status);
  }

  // Waits until its replies have their form.
  settled() {
    return Promise.all(this.#said.map((each) => each.settled?.()));
  }

  // By its text, since a message that came as events has no id.
  find({ role, text }) {
    const said = this.#said.filter((each) => each.role === role);
    return said.find((each) => each.text.includes(text)) ?? said[0];
  }

  #add(node) {
    this.element.append(node);
    return node;
  }

  #fold(kind, label, ...content) {
    return this.#add(html("details", { class: kind }, html("summary", {}, label), ...content));
  }

  #stored(message) {
    this.#text = this.#reasoning = null;
    if (message.role === "system") {
      this.#fold("system", "Stored system message", html("pre", {}, revealed(message.text)));
    } else if (message.role === "tool") {
      this.#toolResult({ ...message, call_id: message.tool_call_id });
    } else {
      if (message.reasoning) this.#think({ text: message.reasoning });
      if (message.text) this.#write(message);
      for (const call of message.tool_calls) this.#toolCall(call);
    }
  }

  #name(author, role) {
    if (author) this.#add(html("p", { class: `author muted ${role}`, dir: "auto" }, author));
  }

  ask(question) {
    const { text, author, attachments } = (this.question = question);
    this.#name(author, "user");
    if (attachments.length)
      this.#add(html("div", { class: "files" }, ...attachments.map((file) => this.#file(file))));
    const edit = iconButton("rename", "Edit", () => this.actions.edit(this));
    const element = html("p", { class: "message user", hidden: !text }, text);
    this.#add(html("div", { class: "question" }, edit, element));
    this.#said.push({ role: "user", text, element });
  }

  #file({ id, name, media_type }) {
    name ??= media_type.replace("/", ".");
    const read = () => this.actions.readFile(id);
    const click = async () => save(name, await read());
    return html(
      "button",
      { "aria-label": `Save ${name}`, click },
      thumbnail(name, media_type, read),
    );
  }

  apply({ kind, data }) {
    // A caller's retry begins an attempt with no `restart`.
    if (kind === "restart" || data.attempt !== this.#attempt) this.#discardDraft();
    this.#attempt = data.attempt;
    if (kind === "text") this.#write(data);
    else if (kind === "reasoning") this.#think(data);
    else if (kind === "tool_call") this.#toolCall(data);
    else if (kind === "tool_result") this.#toolResult(data);
    else if (kind === "waiting") this.#waitFor(data.calls);
    else if (kind === "decision") this.#removeRequest(data.id);
    else if (kind === "end") this.#end(data);
  }

  // What came after the last tool event is about to be written again.
  #discardDraft() {
    this.#said = this.#said.filter((each) => each !== this.#text);
    this.#text?.element.remove();
    this.#reasoning?.parentNode.remove();
    this.#text = this.#reasoning = null;
  }

  #waitFor(calls) {
    this.#requests = new Map(calls.map((call) => [call.id, this.#request(call)]));
    if (calls.length === 0) return this.#waiting.remove();
    this.#add(this.#waiting).replaceChildren(...this.#requests.values());
  }

  // The other requests stay as they are, so that they lose no click and no focus.
  #removeRequest(id) {
    this.#requests.get(id)?.remove();
    if (!this.#waiting.hasChildNodes()) this.#waiting.remove();
  }

  #request(call) {
    if (call.by !== "user")
      return html("p", { class: "muted" }, `Waiting for the host to decide on ${call.name}.`);
    const choice = (label, verb, attributes) => {
      const click = async ({ detail: clicks }) => {
        // The next request moves into this one's place, under the second half of a double click.
        if (clicks > 1) return;
        // The keyboard's focus would be lost with the card.
        if (clicks === 0) this.actions.focus();
        card.inert = true;
        card.inert = await this.actions.decide(this, verb, call.id);
      };
      return html("button", { ...attributes, click }, label);
    };
    const isApproval = call.kind === "approval";
    const card = html(
      "div",
      { class: "card" },
      html("b", {}, isApproval ? `Allow ${call.name}?` : `Waiting for a result of ${call.name}.`),
      html("pre", {}, call.arguments),
      html(
        "footer",
        {},
        choice("Deny", "deny"),
        isApproval && choice("Approve", "approve", { class: "primary" }),
      ),
    );
    return card;
  }

  #write({ text, author }) {
    if (!this.#text) {
      this.#name(author, "assistant");
      const element = this.#add(html("div", { class: "message assistant" }));
      this.#said.push((this.#text = Object.assign(new Markdown(element), { role: "assistant" })));
    }
    this.#text.append(text);
  }

  #think({ text }) {
    this.#reasoning ??= this.#fold("reasoning", "Reasoning", html("pre")).lastChild;
    this.#reasoning.append(text);
  }

  #toolCall(call) {
    this.#text = this.#reasoning = null;
    this.#tools.set(
      call.id,
      this.#fold("tool", `Tool: ${call.name}`, html("pre", {}, revealed(call.arguments))),
    );
  }

  #toolResult({ call_id, text, is_error }) {
    const call = this.#tools.get(call_id) ?? this.#fold("tool", "Tool result");
    call.append(html("pre", {}, revealed(text)));
    if (is_error) call.firstChild.append(html("span", { class: "error" }, " failed"));
  }

  // Returns the line that says how it ended.
  #end({ status, error, reply }) {
    this.status = status;
    this.#waitFor([]);
    this.element.ariaBusy = "false";
    const hasFailed = status === "failed";
    const why = hasFailed
      ? error.message
      : ENDINGS[status === "completed" ? reply?.finish_reason : status];
    const ending =
      why && this.#add(html("p", { class: `ending ${hasFailed ? "error" : "muted"}` }, why));
    if (status !== "merged") this.#addActions(hasFailed || status === "interrupted");
    return ending;
  }

  #addActions(isRetry) {
    const replies = this.#said.filter(({ role }) => role === "assistant");
    const again = () => this.actions.regenerate(this);
    const regenerate = isRetry
      ? html("button", { class: "quiet again", click: again }, "Retry")
      : iconButton("again", "Regenerate", again);
    this.#add(
      html(
        "footer",
        { class: "actions" },
        replies.length > 0 &&
          copyButton("Copy", () => replies.map(({ text }) => text).join("\n\n")),
        this.question && regenerate,
        iconButton("fork", "Fork from here", () => this.actions.fork(this)),
      ),
    );
  }
}
