// The box for the next message, with its files.

import { randomId } from "./api.js";
import { html, iconButton } from "./dom.js";
import * as drafts from "./drafts.js";
import { ACCEPTED, thumbnail } from "./files.js";

const IME_KEY_CODE = 229;

export class Composer {
  #draft;
  #busy = true;

  constructor(conversation, { closed, onSend, onStop, onInput, onRefusal }) {
    Object.assign(this, { conversation, onSend, onRefusal });
    this.input = html("textarea", {
      rows: 1,
      dir: "auto",
      autocomplete: "off", // Back must not bring an earlier user's words into it.
      placeholder: "Message",
      "aria-label": "Message",
      keydown: (event) => this.#onKey(event, onStop),
      paste: (event) => this.#onPaste(event),
      input: () => {
        this.#save();
        onInput();
      },
    });
    const picker = html("input", { type: "file", accept: ACCEPTED, multiple: true, hidden: true });
    picker.onchange = () => {
      this.#attach(picker.files);
      picker.value = "";
    };
    this.files = html("ul", { class: "files" });
    this.send = iconButton("send", "Send", () => this.#submit());
    this.stop = iconButton("stop", "Stop", (event) => {
      this.input.focus();
      // Stop takes the place of Send, so the second half of a double click lands on it.
      if (event.detail < 2) onStop();
    });
    const attach = iconButton("attach", "Attach an image or a PDF", () => picker.click());
    this.element = html(
      "div",
      { class: "composer" },
      ...[this.files, picker, attach, this.input, this.send, this.stop],
    );
    this.#readDraft();
    drafts.sending.addEventListener(conversation, () => this.#readDraft(), { signal: closed });
  }

  // `isNew` is undefined until the conversation has been read.
  show({ busy, replying, isNew = this.#draft.isNew }) {
    this.#busy = busy;
    this.#draft.isNew = isNew;
    this.send.hidden = replying;
    this.stop.hidden = !replying;
    this.#save();
  }

  #readDraft() {
    this.#draft = drafts.read(this.conversation);
    if (this.input.value !== this.#draft.text) this.input.value = this.#draft.text;
    this.#drawFiles();
    this.#save();
  }

  get #canSend() {
    return !this.#busy && Boolean(this.input.value.trim() || this.#draft.files.length);
  }

  #save() {
    this.send.disabled = !this.#canSend;
    this.#draft.text = this.input.value;
    drafts.write(this.conversation, this.#draft);
  }

  #attach([...files]) {
    const isTaken = (file) => ACCEPTED.split(",").includes(file.type);
    const refused = files.find((file) => !isTaken(file));
    this.onRefusal(refused ? `${refused.name} is no PNG, JPEG, GIF, WebP or PDF file.` : "");
    this.#setFiles([...this.#draft.files, ...files.filter(isTaken)]);
  }

  #setFiles(files) {
    this.#draft.files = files;
    this.#drawFiles();
    this.#save();
    this.input.focus();
  }

  #drawFiles() {
    const { files } = this.#draft;
    const row = (file) =>
      html(
        "li",
        {},
        thumbnail(file.name, file.type, () => file),
        iconButton("close", `Remove ${file.name}`, () =>
          this.#setFiles(files.filter((each) => each !== file)),
        ),
      );
    this.files.replaceChildren(...files.map(row));
  }

  #onPaste(event) {
    const { files, types } = event.clipboardData;
    // A word processor offers its text as a picture too.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    this.#attach(files);
  }

  #onKey(event, onStop) {
    // Safari ends a composition before its Enter arrives, and marks that only by the key code.
    if (event.isComposing || event.keyCode === IME_KEY_CODE) return;
    if (event.key === "Escape") onStop();
    if (event.key === "Enter" && !event.shiftKey) {
      event.preventDefault();
      this.#submit();
    }
  }

  #submit() {
    if (!this.#canSend) return;
    const { text, files } = this.#draft;
    // A second try keeps its id, even after a reload, so a lost answer makes no second turn.
    const content = JSON.stringify([text, ...files.map(({ name, size }) => [name, size])]);
    if (this.#draft.attempt?.content !== content) this.#draft.attempt = { content, id: randomId() };
    this.#save();
    this.input.focus();
    this.onSend(text, files, this.#draft.attempt.id);
  }
}
