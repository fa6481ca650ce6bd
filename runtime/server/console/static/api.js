// The server's routes. Addresses are relative, so the console works under any prefix.

const ROOT = new URL("../api/v1/", import.meta.url);
const KEY = `key ${ROOT}`;
const MAX_PAUSE = 5000;

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

// `crypto.randomUUID` is missing on plain HTTP.
export const randomId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) =>
    byte.toString(16).padStart(2, "0"),
  ).join("");

class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function explain(response) {
  const body = await response.json().catch(() => null);
  const said = [body?.error?.message, body?.detail].find((each) => typeof each === "string");
  return new ApiError(
    said ?? `The server answered with status ${response.status}.`,
    response.status,
  );
}

async function request(method, path, { body, headers = {}, signal } = {}) {
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY)}`;
  if (body) headers["Content-Type"] = "application/json";
  const options = {
    method,
    headers,
    signal,
    cache: "no-store",
    body: body && JSON.stringify(body),
  };
  const response = await fetch(new URL(path, ROOT), options).catch(() => {
    throw new ApiError("The server cannot be reached. Check your connection, and try again.", 0);
  });
  if (!response.ok) throw await explain(response);
  return response;
}

const json = async (...args) => (await request(...args)).json();
const at = (conversation) => `sessions/${encodeURIComponent(conversation)}`;

export const statistics = () => json("GET", "operator/statistics");
export const sessions = async (limit, offset) =>
  (await json("GET", `sessions?limit=${limit}&offset=${offset}`)).sessions;
export const search = (q, limit) => json("GET", `search?${new URLSearchParams({ q, limit })}`);
export const rename = (conversation, title) =>
  request("PATCH", at(conversation), { body: { title } });
export const remove = (conversation) => request("DELETE", at(conversation));
export const preview = (conversation, text) =>
  json("POST", `${at(conversation)}/preview`, { body: { text } });
export const cancel = (conversation, turn) =>
  request("POST", `${at(conversation)}/turns/${turn}/cancel`);

export async function messages(conversation, limit, before) {
  const query = new URLSearchParams(before ? { limit, before } : { limit });
  return (await json("GET", `${at(conversation)}/messages?${query}`)).messages;
}

export async function start(conversation, text, requestId) {
  const headers = { "Idempotency-Key": requestId };
  return (await json("POST", `${at(conversation)}/turns`, { body: { text }, headers })).number;
}

// `EventSource` cannot send a key, so the stream is parsed here.
async function* parse(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let fields = {};
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (rest + chunk.value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines) {
      const field = /^(id|event|data): ?(.*)$/s.exec(line);
      if (field) fields[field[1]] = field[2];
      if (line) continue;
      if (fields.data) yield { id: fields.id, kind: fields.event, data: JSON.parse(fields.data) };
      fields = {};
    }
  }
}

// Gives each event of a turn once, through any number of lost connections.
export async function* follow(conversation, turn, signal, onConnection) {
  const headers = {};
  for (let pause = 250; !signal.aborted; pause = Math.min(pause * 2, MAX_PAUSE)) {
    try {
      const response = await request("GET", `${at(conversation)}/turns/${turn}/events`, {
        headers,
        signal,
      });
      onConnection(true);
      for await (const event of parse(response)) {
        headers["Last-Event-ID"] = event.id;
        pause = 250;
        yield event;
        if (event.kind === "end") return;
      }
    } catch (error) {
      if (error.status >= 400 && error.status < 500 && error.status !== 429) throw error;
    }
    onConnection(false);
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}
