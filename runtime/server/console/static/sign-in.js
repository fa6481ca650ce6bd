// Who is using the tab. Whenever that changes, the page is loaded again, so nothing of theirs stays.

import * as api from "./api.js";
import { byId } from "./dom.js";
import * as drafts from "./drafts.js";

const otherTabs = new BroadcastChannel(import.meta.url);
let owner = null;

function reload() {
  byId("app").hidden = true;
  location.reload();
}

function signOut() {
  api.forgetKey();
  drafts.forget();
  history.replaceState(null, "", location.pathname);
  reload();
}

// A host's cookie can come to name another user while the page is open.
export const checkOwner = () =>
  api.owner().then(
    (now) => now === owner || reload(),
    () => {},
  );

// Waits until the caller is let in. The first try has no key, since a host may use a cookie.
export async function admit() {
  for (;;) {
    const [chat, operator] = await Promise.allSettled([api.owner(), api.statistics()]);
    const outage = [chat.reason, operator.reason].find((error) => error?.mayPass);
    if (chat.value || (operator.value && !outage)) {
      byId("sign-in").hidden = byId("refusal").hidden = true;
      watchOwner(chat.value ?? null);
      return { mayChat: !chat.reason, statistics: operator.value };
    }
    const error = outage ?? chat.reason;
    const keyMayHelp = [401, 403].includes(error.status) && !error.isRedirect;
    await (keyMayHelp ? askForKey(error) : askToRetry(error));
  }
}

function watchOwner(user) {
  owner = user;
  if (drafts.claim(owner)) history.replaceState(null, "", location.pathname);
  otherTabs.onmessage = ({ data }) => data === owner && signOut();
  byId("sign-out").onclick = () => {
    otherTabs.postMessage(owner);
    signOut();
  };
  // Back can bring the page out of the browser's cache, as its last user left it.
  addEventListener("pageshow", (event) => event.persisted && reload());
  if (owner === null) return;
  api.signIn.addEventListener("expired", reload, { once: true });
  addEventListener("focus", checkOwner);
}

function askToRetry({ message, isRedirect }) {
  byId("sign-in").hidden = true;
  byId("refusal").hidden = false;
  byId("refusal-reason").textContent = message;
  byId("host-sign-in").hidden = !isRedirect;
  byId("host-sign-in").href = api.OWNER_URL;
  return new Promise((resolve) => (byId("try-again").onclick = resolve));
}

function askForKey({ message, wantsKey, status }) {
  const [form, input, error] = ["sign-in", "key", "sign-in-error"].map(byId);
  // A server that wants a key words its refusal for programmers. Any other is the host's own.
  if (api.hasKey() && status === 401) error.textContent = "The server does not know this key.";
  else error.textContent = wantsKey ? "" : message;
  api.forgetKey();
  byId("refusal").hidden = true;
  form.hidden = form.inert = false;
  input.focus();
  input.select();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      const key = input.value.trim();
      if (/[^ -~]/.test(key)) return void (error.textContent = "A key has only ASCII characters.");
      form.inert = true;
      resolve(api.setKey(key));
    };
  });
}
