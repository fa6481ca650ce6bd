// Shows the prompt that the next turn would send, and why each message is in it or not.

import * as api from "./api.js";
import { html, revealed } from "./dom.js";

const STAND_IN = "(your next message)";
const TYPING_PAUSE = 300;
const PAGE_TURNS = 200;
const MAX_PAGES = 5;
const RANKS = { question: 0, recalled: 1, similar: 1, neighbour: 2 };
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

// The question, then what was recalled for it, then the rest from the newest back.
function inOrder(verdicts) {
  const rank = ({ reason }) => RANKS[reason] ?? 3;
  return verdicts.toReversed().sort((a, b) => rank(a) - rank(b));
}

// Only messages within the memory's reach have verdicts, so the others are counted in the history.
async function storedIds(conversation) {
  const ids = [];
  let before;
  for (let pages = 0; pages < MAX_PAGES && before !== null; pages++) {
    const page = await api.messages(conversation, PAGE_TURNS, before);
    for (const { id } of page.messages) ids.push(id);
    before = page.next_before;
  }
  return { ids, isWhole: before === null };
}

function counts(verdicts, { ids, isWhole }) {
  // A long message can be recalled in several parts.
  const kept = new Set(verdicts.filter(({ gate }) => !gate).map(({ id }) => id));
  const judged = new Set(verdicts.map(({ id }) => id));
  const out = ids.filter((id) => !kept.has(id));
  const unlisted = out.filter((id) => !judged.has(id)).length;
  const beyond = unlisted ? `. ${unlisted} of those are too old to be listed.` : "";
  return `${kept.size} in the prompt, ${isWhole ? "" : "over "}${out.length} left out${beyond}`;
}

export class Inspector {
  #timer = null;
  #latest = 0;
  #stored = null;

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

  historyChanged() {
    this.#stored = null;
    this.refreshSoon();
  }

  refreshSoon() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.refresh(), TYPING_PAUSE);
  }

  async refresh() {
    if (this.element.hidden) return;
    const mine = ++this.#latest;
    const text = this.draft();
    const body = text.trim() ? { text } : { text: STAND_IN, recall: false };
    this.#stored ??= storedIds(this.conversation);
    let stored, failure;
    let preview = { verdicts: [], messages: [] };
    try {
      [preview, stored] = await Promise.all([api.preview(this.conversation, body), this.#stored]);
    } catch (error) {
      [failure, this.#stored] = [error, null];
    }
    if (mine !== this.#latest) return;
    this.count.className = failure ? "error" : "muted";
    this.count.textContent = failure?.message ?? counts(preview.verdicts, stored);
    this.verdicts.replaceChildren(...inOrder(preview.verdicts).map(verdictRow));
    this.prompt.replaceChildren(...preview.messages.map(promptRow));
  }
}
