// What was typed and not yet sent. It is kept in the tab, and only for the user who typed it.

const KEY = `drafts ${import.meta.url}`;

let owner = null;
let drafts = new Map();

// Returns whether the tab was last used by someone else.
export function claim(user) {
  const stored = JSON.parse(sessionStorage.getItem(KEY));
  owner = user;
  drafts = new Map(stored?.owner === owner ? stored.drafts : []);
  store();
  return stored !== null && stored.owner !== owner;
}

export function forget() {
  drafts.clear();
  sessionStorage.removeItem(KEY);
}

function store() {
  // Files may not fit in the storage, so they last only as long as the page.
  const withoutFiles = (name, value) => (name === "files" ? [] : value);
  try {
    sessionStorage.setItem(KEY, JSON.stringify({ owner, drafts: [...drafts] }, withoutFiles));
  } catch {
    // The storage is full. An older copy could bring back words that have been sent since.
    sessionStorage.removeItem(KEY);
  }
}

// A draft has `text`, `files`, the `attempt` to send it, and whether its conversation `isNew`.
export const read = (conversation) => drafts.get(conversation) ?? { text: "", files: [] };

export function write(conversation, draft) {
  if (draft.text || draft.files.length) drafts.set(conversation, draft);
  else drafts.delete(conversation);
  store();
}

// It sends an event named after a conversation when that one's draft has been sent.
export const sending = new EventTarget();

// Takes out what was sent, and keeps whatever was added while it was on its way. By now the pane
// that sent it may have closed, and another may show the draft.
export function removeSent(conversation, text, files) {
  const draft = read(conversation);
  draft.attempt = null;
  draft.isNew = false;
  draft.files = draft.files.filter((file) => !files.includes(file));
  if (draft.text.startsWith(text)) draft.text = draft.text.slice(text.length);
  write(conversation, draft);
  sending.dispatchEvent(new Event(conversation));
}

export const ofNewConversations = () =>
  [...drafts].filter(([, draft]) => draft.isNew).map(([conversation]) => conversation);
