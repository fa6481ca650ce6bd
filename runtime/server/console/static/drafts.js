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
  sessionStorage.setItem(KEY, JSON.stringify({ owner, drafts: [...drafts] }, withoutFiles));
}

// A draft has `text`, `files`, the `attempt` to send it, and whether its conversation `isNew`.
export const read = (conversation) => drafts.get(conversation) ?? { text: "", files: [] };

export function write(conversation, draft) {
  if (draft.text || draft.files.length) drafts.set(conversation, draft);
  else drafts.delete(conversation);
  store();
}

export const ofNewConversations = () =>
  [...drafts].filter(([, draft]) => draft.isNew).map(([conversation]) => conversation);
