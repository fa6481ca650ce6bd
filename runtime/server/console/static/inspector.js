// Shows the prompt that the next turn would send, and why each message is in it or not.

import * as api from "./api.js";
import { html, revealed } from "./dom.js";

const STAND_IN = "(your next message)";
const TYPING_PAUSE = 300;
const TOOLTIP_CHARACTERS = 500;
const REASONS = {
  question: "The question",
  verbatim: "Word for word",
  digest: "Quoted in the digest",
  summary: "In the summary",
  recalled: "Recalled: its words match",
  similar: "Recalled: its meaning is close",
  neighbour: "Next to a recalled message",
  empty: "Blank",
  error: "Its turn failed",
  unfinished: "Its turn did not finish",
  withheld: "Withheld after a refusal",
  stored_system: "A stored system message",
  stray_result: "A result without its call",
  doubled: "The same question, unanswered",
  window: "Outside the window",
  budget: "Over the token budget",
};

function verdictRow({ role, text, reason, gate }) {
  const label = (REASONS[reason] ?? reason.replaceAll("_", " ")) + (gate ? ` · gate ${gate}` : "");
  // An assistant's message with no text is kept only for its calls.
  const shown = text === "" && role === "assistant" && !gate ? "(calls a tool)" : revealed(text);
  return html(
    "li",
    { class: gate ? "out" : "in", title: shown.slice(0, TOOLTIP_CHARACTERS) },
    html("b", {}, role),
    html("p", { dir: "auto" }, shown),
    html("span", { class: "badge", "data-reason": reason }, label),
  );
}

function promptRow({ role, text, tool_calls }) {
  const calls = tool_calls.map((call) => `${call.name} ${revealed(call.arguments)}`);
  const whole = [revealed(text), ...calls].filter(Boolean).join("\n");
  return html("li", {}, html("b", {}, role), html("p", { dir: "auto" }, whole));
}

export class Inspector {
  #timer = null;
  #latest = 0;

  constructor(conversation, draft) {
    this.conversation = conversation;
    this.draft = draft;
    this.count = html("p", { class: "muted" });
    this.verdicts = html("ol", { class: "verdicts" });
    this.prompt = html("ol");
    this.element = html(
      "aside",
      { class: "inspector", "aria-label": "Next prompt", tabindex: 0, hidden: true },
      html("h3", {}, "Next prompt"),
      this.count,
      this.verdicts,
      html("details", {}, html("summary", {}, "As the model gets it"), this.prompt),
    );
  }

  toggle() {
    this.element.hidden = !this.element.hidden;
    this.refresh();
    return !this.element.hidden;
  }

  refreshSoon() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.refresh(), TYPING_PAUSE);
  }

  async refresh() {
    if (this.element.hidden) return;
    const mine = ++this.#latest;
    const {
      verdicts = [],
      messages = [],
      message,
    } = await api
      .preview(this.conversation, this.draft().trim() ? this.draft() : STAND_IN)
      .catch((error) => error);
    if (mine !== this.#latest) return;
    const kept = verdicts.filter((verdict) => !verdict.gate).length;
    this.count.className = message ? "error" : "muted";
    this.count.textContent = message ?? `${kept} in the prompt, ${verdicts.length - kept} left out`;
    this.verdicts.replaceChildren(...verdicts.map(verdictRow));
    this.prompt.replaceChildren(...messages.map(promptRow));
  }
}
