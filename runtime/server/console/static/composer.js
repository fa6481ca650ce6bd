// The box for the next message. Its draft survives a reload.

import { randomId } from "./api.js";
import { html, iconButton } from "./dom.js";

const IME_KEY_CODE = 229;

export class Composer {
  #attempt = null;
  #busy = true;

  constructor(conversation, { onSend, onStop, onInput }) {
    this.storageKey = `draft ${conversation}`;
    this.onSend = onSend;
    this.input = html("textarea", {
      rows: 1,
      dir: "auto",
      placeholder: "Write a message",
      "aria-label": "Message",
      keydown: (event) => this.#onKey(event, onStop),
      input: () => {
        this.#save();
        onInput();
      },
    });
    this.input.value = sessionStorage.getItem(this.storageKey) ?? "";
    this.send = iconButton("send", "Send", () => this.#submit());
    this.stop = iconButton("stop", "Stop", () => {
      this.input.focus();
      onStop();
    });
    this.element = html("div", { class: "composer" }, this.input, this.send, this.stop);
    this.show({ busy: true, replying: false });
  }

  show({ busy, replying }) {
    this.#busy = busy;
    this.send.disabled = busy || !this.input.value.trim();
    this.send.hidden = replying;
    this.stop.hidden = !replying;
  }

  // Takes out what was sent, and keeps whatever was typed while it was on its way.
  sent(text) {
    this.#attempt = null;
    if (this.input.value.startsWith(text)) this.input.value = this.input.value.slice(text.length);
    this.#save();
  }

  #save() {
    this.send.disabled = this.#busy || !this.input.value.trim();
    if (this.input.value) sessionStorage.setItem(this.storageKey, this.input.value);
    else sessionStorage.removeItem(this.storageKey);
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
    const text = this.input.value;
    if (this.#busy || !text.trim()) return;
    // A second try keeps its id, so a request whose answer was lost makes no second turn.
    if (this.#attempt?.text !== text) this.#attempt = { text, id: randomId() };
    this.input.focus();
    this.onSend(text, this.#attempt.id);
  }
}
