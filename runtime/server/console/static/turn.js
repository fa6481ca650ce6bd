// One turn of a transcript. Stored messages and live events draw the same thing.

import { html, revealed } from "./dom.js";

const ENDINGS = {
  cancelled: "Stopped.",
  interrupted: "The server stopped before this reply was complete.",
};

export class TurnView {
  #tools = new Map();
  #text = null;
  #reasoning = null;
  #attempt;
  #pending = [];
  #waiting = html("p", { class: "waiting muted", role: "status" });

  constructor(number) {
    this.number = number;
    this.element = html("article", { class: "turn" });
  }

  // An open turn shows only its question here: the rest comes from its events.
  static fromMessages(messages) {
    const { turn, status, error } = messages[0];
    const view = new TurnView(turn);
    const open = ["queued", "running", "waiting"].includes(status);
    for (const message of messages) {
      if (message.role === "user") view.question(message.text, message.author);
      else if (!open) view.#stored(message);
    }
    if (open) view.begin();
    else view.end({ status, error: error && { message: error } });
    return view;
  }

  get open() {
    return this.element.ariaBusy === "true";
  }

  // By its text, since a message that came as events has no id.
  find({ role, text }) {
    const said = [...this.element.querySelectorAll(`.message.${role}`)];
    return said.find((each) => each.textContent.includes(text)) ?? said[0] ?? this.element;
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
      this.toolResult({ ...message, call_id: message.tool_call_id });
    } else {
      this.#name(message.author, "assistant");
      if (message.reasoning) this.reasoning({ text: message.reasoning });
      if (message.text) this.text(message);
      for (const call of message.tool_calls) this.toolCall(call);
    }
  }

  #name(author, role) {
    if (author) this.#add(html("p", { class: `author muted ${role}`, dir: "auto" }, author));
  }

  question(text, author) {
    this.#name(author, "user");
    this.#add(html("p", { class: "message user", dir: "auto" }, text));
  }

  begin() {
    this.element.ariaBusy = "true";
  }

  apply({ kind, data }) {
    // A caller's retry begins an attempt with no `restart`.
    if (kind === "restart" || data.attempt !== this.#attempt) this.#discardDraft();
    this.#attempt = data.attempt;
    if (kind === "text") this.text(data);
    else if (kind === "reasoning") this.reasoning(data);
    else if (kind === "tool_call") this.toolCall(data);
    else if (kind === "tool_result") this.toolResult(data);
    else if (kind === "waiting") this.#waitFor(data.calls);
    else if (kind === "decision") this.#waitFor(this.#pending.filter(({ id }) => id !== data.id));
    else if (kind === "end") this.end(data);
  }

  // What came after the last tool event is about to be written again.
  #discardDraft() {
    this.#text?.remove();
    this.#reasoning?.parentNode.remove();
    this.#text = this.#reasoning = null;
  }

  #waitFor(calls) {
    this.#pending = calls;
    if (calls.length === 0) return this.#waiting.remove();
    const names = calls.map(({ name }) => name).join(", ");
    this.#add(this.#waiting).textContent = `Waiting for a decision on: ${names}`;
  }

  text({ text }) {
    this.#text ??= this.#add(html("p", { class: "message assistant", dir: "auto" }));
    this.#text.append(text);
  }

  reasoning({ text }) {
    this.#reasoning ??= this.#fold("reasoning", "Reasoning", html("pre")).lastChild;
    this.#reasoning.append(text);
  }

  toolCall(call) {
    this.#text = this.#reasoning = null;
    this.#tools.set(
      call.id,
      this.#fold("tool", `Tool: ${call.name}`, html("pre", {}, revealed(call.arguments))),
    );
  }

  toolResult({ call_id, text, is_error }) {
    const call = this.#tools.get(call_id) ?? this.#fold("tool", "Tool result");
    call.append(html("pre", {}, revealed(text)));
    if (is_error) call.firstChild.append(html("span", { class: "error" }, " failed"));
  }

  end({ status, error }) {
    this.#waitFor([]);
    this.element.ariaBusy = "false";
    this.element.normalize();
    if (status === "failed") this.#add(html("p", { class: "ending error" }, error.message));
    else if (status in ENDINGS) this.#add(html("p", { class: "ending muted" }, ENDINGS[status]));
  }
}
