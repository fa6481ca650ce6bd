// Makes elements. A string child is always a text node, so nothing is ever parsed as markup.

const ICONS = {
  menu: "M4 6h16M4 12h16M4 18h16",
  close: "M6 6l12 12M18 6L6 18",
  rename: "M4 20l1-5L16 4l4 4L9 19zM14 6l4 4",
  delete: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  beside: "M4 5h16v14H4zM12 5v14",
  inspect: "M12 4l9 5-9 5-9-5zM3 14l9 5 9-5",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  attach: "M12 5v14M5 12h14",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  done: "M5 13l4 4L19 7",
  again: "M19 12a7 7 0 1 1-2-5l2 2M19 4v5h-5",
  fork: "M12 20v-7L6 7V4M12 13l6-6V4",
};
const COPIED_FOR = 1500;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

// The server sends null for what it keeps private.
export const revealed = (text) => text ?? "(hidden by the server)";

export const byId = (id) => document.getElementById(id);

// The address holds what a reload restores.
export const address = () => new URLSearchParams(location.hash.slice(1));

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const icon = (name) =>
  svg("svg", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

export const iconButton = (name, label, click) =>
  html(
    "button",
    { type: "button", class: `icon ${name}`, title: label, "aria-label": label, click },
    icon(name),
  );

// `navigator.clipboard` is missing on plain HTTP, and this way works everywhere.
export function copyButton(label, text) {
  const button = iconButton("copy", label, () => {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text());
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    if (document.execCommand("copy")) button.replaceChildren(icon("done"));
    document.removeEventListener("copy", fill);
    setTimeout(() => button.replaceChildren(icon("copy")), COPIED_FOR);
  });
  return button;
}

// Shows a modal form. It stays open, with the error, if `action` throws.
export function ask({ heading, content, verb, danger = false, action }) {
  const error = html("p", { class: "error", role: "alert" });
  const confirm = html("button", { class: danger ? "primary danger" : "primary" }, verb);
  const cancel = html("button", { type: "button", click: () => dialog.close() }, "Cancel");
  async function submit(event) {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await action();
      dialog.close();
    } catch (failure) {
      error.textContent = failure.message;
      confirm.disabled = false;
    }
  }
  const dialog = html(
    "dialog",
    { class: "card", "aria-label": heading, close: () => dialog.remove() },
    html(
      "form",
      { submit },
      html("h2", {}, heading),
      ...content,
      error,
      html("footer", {}, cancel, confirm),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
}
