// Shows a reply as Markdown. The server parses it, and the elements are built here.
//
// New text is shown at once, as it is, and takes its form when the server has answered. Only the
// last two blocks can still change, so those before them are not sent again.

import * as api from "./api.js";
import { copyButton, html } from "./dom.js";

// The server's limits on a request.
const MAX_CHARACTERS = 32_000;
const MAX_TEXTS = 100;
const PAUSE = 120;

const stale = new Set();
let isParsing = false;

function build(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...rest] = node;
  const children = rest.map(build);
  if (tag === "a")
    return html(tag, { ...attributes, target: "_blank", rel: "noopener noreferrer" }, ...children);
  if (tag === "table")
    return html("div", { class: "table", tabindex: 0 }, html(tag, { dir: "auto" }, ...children));
  if (tag === "pre") {
    const code = rest[0].replace(/\n$/, "");
    const bar = html(
      "header",
      { "data-language": attributes.language },
      copyButton("Copy code", () => code),
    );
    return html("div", { class: "code", dir: "ltr" }, bar, html(tag, { tabindex: 0 }, code));
  }
  // Lines of text take their own direction from the style sheet. These place a bullet or a bar.
  const dir = ["ul", "ol", "blockquote"].includes(tag) ? "auto" : tag === "code" && "ltr";
  return html(tag, { ...attributes, dir }, ...children);
}

async function parseStale() {
  isParsing = true;
  await new Promise((resolve) => setTimeout(resolve)); // A page of messages takes one request.
  for (let failures = 0; stale.size;) {
    const batch = [];
    let room = MAX_CHARACTERS;
    for (const view of stale) {
      if ((room -= view.tail.length) < 0 || batch.length === MAX_TEXTS) break;
      stale.delete(view);
      batch.push([view, view.tail]);
    }
    try {
      const parsed = await api.markdown(batch.map(([, text]) => text));
      batch.forEach(([view, text], at) => view.show(text, parsed[at]));
      failures = 0;
      await new Promise((resolve) => setTimeout(resolve, PAUSE));
    } catch (error) {
      for (const [view] of batch) error.mayPass ? stale.add(view) : view.settle();
      await api.pauseAfter(failures++);
    }
  }
  isParsing = false;
}

export class Markdown {
  text = "";
  // How much of the text is in blocks that are final, and the elements of the others.
  #final = 0;
  #open = [];
  #unparsed = html("span", { class: "unparsed" });
  // The white space that the parser dropped from the end. It is shown once more text follows.
  #gap = "";
  #waiters = [];

  constructor(element) {
    this.element = element;
    element.append(this.#unparsed);
  }

  get tail() {
    return this.text.slice(this.#final, this.#final + MAX_CHARACTERS);
  }

  append(text) {
    this.text += text;
    this.#unparsed.append(this.#gap + text);
    this.#gap = "";
    this.#ask();
  }

  // Waits until all the text has its form.
  settled() {
    return this.element.ariaBusy === "true" && new Promise((done) => this.#waiters.push(done));
  }

  settle() {
    this.element.ariaBusy = "false";
    for (const done of this.#waiters.splice(0)) done();
  }

  #ask() {
    this.element.ariaBusy = "true";
    stale.add(this);
    if (!isParsing) parseStale();
  }

  // `blocks` are those of `text`, which was the tail.
  show(text, blocks) {
    const end = this.#final + text.length;
    const elements = blocks.map(([, node]) => build(node));
    this.#unparsed.remove();
    for (const element of this.#open) element.remove();
    this.element.append(...elements);
    // A last line such as "2" is a block of its own only until it has become "2. Next".
    const final = Math.max(blocks.length - (text.length === MAX_CHARACTERS ? 1 : 2), 0);
    const lines = text.split(/(?<=\n|\r(?!\n))/);
    const finalLength = final ? lines.slice(0, blocks[final][0]).join("").length : 0;
    this.#final += finalLength;
    this.#open = elements.slice(final);
    this.#showUnparsed(text, this.text.slice(end));
    // One block that is longer than a request leaves the rest as it is.
    const isStuck = text.length === MAX_CHARACTERS && !finalLength;
    if (end < this.text.length && !isStuck) return this.#ask();
    stale.delete(this);
    this.settle();
  }

  #showUnparsed(parsed, rest) {
    const line = this.#lastLine();
    // Code keeps all its white space but the last line break.
    const kept = line?.matches("pre") ? parsed.replace(/\n$/, "") : parsed.trimEnd();
    const gap = line ? parsed.slice(kept.length) : "";
    this.#unparsed.textContent = rest && gap + rest;
    this.#gap = rest ? "" : gap;
    (line ?? this.element).append(this.#unparsed);
  }

  #lastLine() {
    const last = this.#open.at(-1);
    return (
      last && ([...last.querySelectorAll("pre, li, p")].at(-1) ?? (last.matches("p") ? last : null))
    );
  }
}
