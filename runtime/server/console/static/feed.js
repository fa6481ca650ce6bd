// The tab's one live connection. It carries every open conversation, and the changes to their list.
// A browser has only six connections to a server, for all its tabs, so a hidden tab holds none.

import * as api from "./api.js";

// The server pings every 15 s, so by now two pings are missing.
const SILENCE = 35_000;

// `EventSource` can send no key and shows no pings, so the stream is parsed here.
async function* parse(response, onBytes) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let fields = {};
  for (let chunk; !(chunk = await reader.read()).done;) {
    onBytes();
    const lines = (rest + chunk.value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines) {
      const field = /^(event|data): ?(.*)$/s.exec(line);
      if (field) fields[field[1]] = field[2];
      if (line) continue;
      if (fields.data) yield { kind: fields.event, data: JSON.parse(fields.data) };
      fields = {};
    }
  }
}

// It sends "ready" when it has connected, "change" with each change to the list, and "state".
export class Feed extends EventTarget {
  // Why there is no connection, or "".
  trouble = "";
  #followed = new Map();
  #connection = new AbortController();
  #failures = 0;

  constructor() {
    super();
    document.addEventListener("visibilitychange", () => this.reconnect());
    addEventListener("online", () => this.reconnect());
    this.reconnect();
  }

  // Gives `onEvent` each event after turn number `after` once, through any lost connections.
  follow(conversation, after, onEvent) {
    this.#followed.set(conversation, { position: after, onEvent });
    this.reconnect();
  }

  unfollow(conversation) {
    if (this.#followed.delete(conversation)) this.reconnect();
  }

  async reconnect() {
    this.#connection.abort();
    const { signal } = (this.#connection = new AbortController());
    await new Promise((resolve) => setTimeout(resolve)); // Several changes at once connect once.
    while (!signal.aborted && !document.hidden) {
      const refusal = await this.#read(signal).catch((error) => error);
      if (signal.aborted) return;
      this.#tell(`${refusal?.status ? refusal.message : "The connection was lost."} Reconnecting…`);
      await api.pauseAfter(this.#failures++);
    }
  }

  async #read(replaced) {
    const query = new URLSearchParams({ changes: true });
    for (const [conversation, { position }] of this.#followed) {
      query.append("session", conversation);
      query.append("after", position);
    }
    const reading = new AbortController();
    let timer;
    const heard = () => {
      clearTimeout(timer);
      timer = setTimeout(() => reading.abort(), SILENCE);
    };
    try {
      heard();
      const response = await api.feed(query, AbortSignal.any([replaced, reading.signal]));
      for await (const event of parse(response, heard)) {
        if (replaced.aborted) return;
        this.#deliver(event);
      }
    } finally {
      clearTimeout(timer);
      reading.abort();
    }
  }

  #deliver({ kind, data }) {
    if (kind === "ready") {
      for (const [conversation, each] of this.#followed)
        each.position = data.positions[conversation];
      this.#failures = 0;
      this.#tell("");
    }
    if (kind === "ready" || kind === "change")
      return this.dispatchEvent(new CustomEvent(kind, { detail: data }));
    const followed = this.#followed.get(data.conversation);
    followed.position = data.position;
    followed.onEvent({ kind, data });
  }

  #tell(trouble) {
    this.trouble = trouble;
    this.dispatchEvent(new Event("state"));
  }
}
