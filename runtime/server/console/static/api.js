// The server's routes. Addresses are relative, so the console works under any prefix.

const ROOT = new URL("../api/v1/", import.meta.url);
const KEY = `key ${ROOT}`;
const PATIENCE = 30_000;
const UPLOAD_PATIENCE = 300_000;
const MAX_PAUSE = 5000;

export const OWNER_URL = new URL("console/owner", ROOT);

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

// It sends "expired" whenever the server does not know who is calling.
export const signIn = new EventTarget();

// `crypto.randomUUID` is missing on plain HTTP.
export const randomId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) =>
    byte.toString(16).padStart(2, "0"),
  ).join("");

class ApiError extends Error {
  constructor(message, status, { wantsKey = false, isRedirect = false } = {}) {
    super(message);
    Object.assign(this, { status, wantsKey, isRedirect });
  }

  get mayPass() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

const unreachable = () => {
  throw new ApiError("The server cannot be reached. Check your connection, and try again.", 0);
};

async function explain(response) {
  // No route redirects, so this is a host that sends its user to its own sign-in page.
  if (response.type === "opaqueredirect")
    return new ApiError("You are not signed in.", 401, { isRedirect: true });
  const body = await response.json().catch(() => null);
  const said = [body?.error?.message, body?.detail].find((each) => typeof each === "string");
  const wantsKey = /^bearer/i.test(response.headers.get("WWW-Authenticate"));
  const message = said ?? `The server answered with status ${response.status}.`;
  return new ApiError(message, response.status, { wantsKey });
}

async function request(method, path, { body, id, signal = AbortSignal.timeout(PATIENCE) } = {}) {
  const headers = {};
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY)}`;
  if (body) headers["Content-Type"] = "application/json";
  if (id) headers["Idempotency-Key"] = id;
  const response = await fetch(new URL(path, ROOT), {
    method,
    headers,
    signal,
    cache: "no-store",
    redirect: "manual",
    body: body && JSON.stringify(body),
  }).catch(unreachable);
  if (response.ok) return response;
  const error = await explain(response);
  if (error.status === 401) signIn.dispatchEvent(new Event("expired"));
  throw error;
}

// Waits longer after each failure in a row.
export const pauseAfter = (failures) =>
  new Promise((resolve) => setTimeout(resolve, Math.min(250 * 2 ** failures, MAX_PAUSE)));

// Repeats a request until the server has answered it.
export async function insist(send) {
  for (let failures = 0; ; await pauseAfter(failures++)) {
    try {
      return await send();
    } catch (error) {
      if (!error.mayPass) throw error;
    }
  }
}

const json = async (...args) => (await request(...args)).json().catch(unreachable);
const at = (conversation) => `sessions/${encodeURIComponent(conversation)}`;

export const owner = async () => (await json("GET", OWNER_URL)).owner;
export const markdown = (texts) => json("POST", "console/markdown", { body: { texts } });
export const feed = (query, signal) => request("GET", `feed?${query}`, { signal });

export const statistics = () => json("GET", "operator/statistics");
export const waiting = (limit) => json("GET", `operator/waiting?limit=${limit}`);
export const usage = (limit) => json("GET", `operator/usage?limit=${limit}`);

export const sessions = async (limit, offset) =>
  (await json("GET", `sessions?limit=${limit}&offset=${offset}`)).sessions;
export const search = (q, limit) =>
  json("GET", `search?${new URLSearchParams({ q, limit, matches: true })}`);

export const info = (conversation) => json("GET", `${at(conversation)}/info`);
export const rename = (conversation, title) =>
  request("PATCH", at(conversation), { body: { title } });
export const remove = (conversation) => request("DELETE", at(conversation));
export const fork = (conversation, body) => request("POST", `${at(conversation)}/fork`, { body });
export const preview = (conversation, body) =>
  json("POST", `${at(conversation)}/preview`, { body });
export const messages = (conversation, limit, before) =>
  json(
    "GET",
    `${at(conversation)}/messages?${new URLSearchParams(before ? { limit, before } : { limit })}`,
  );
export const attachment = async (conversation, id) => {
  const signal = AbortSignal.timeout(UPLOAD_PATIENCE);
  return (await request("GET", `${at(conversation)}/attachments/${id}`, { signal })).blob();
};

export const start = (conversation, body, id) => {
  const signal = AbortSignal.timeout(body.attachments.length ? UPLOAD_PATIENCE : PATIENCE);
  return json("POST", `${at(conversation)}/turns`, { body, id, signal });
};
export const regenerate = (conversation, turn, id) =>
  json("POST", `${at(conversation)}/regenerate`, { body: { turn }, id });
export const turn = (conversation, number) => json("GET", `${at(conversation)}/turns/${number}`);

// `verb` is "cancel", "approve" or "deny".
export const steer = (conversation, number, verb, body) =>
  json("POST", `${at(conversation)}/turns/${number}/${verb}`, { body });
