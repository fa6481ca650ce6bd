// Signs in, and shows what the caller may see: conversations, the operator's charts, or both.

import * as api from "./api.js";
import { byId, icon } from "./dom.js";
import { watch } from "./operator.js";
import { startSearch } from "./search.js";
import { Sidebar } from "./sidebar.js";
import { Workspace } from "./workspace.js";

function showView(name) {
  for (const view of ["chat", "operator"]) {
    byId(view).hidden = view !== name;
    byId(`show-${view}`).ariaPressed = view === name;
  }
  byId("menu").hidden = name !== "chat";
}

function showMenu(open) {
  byId("menu").ariaExpanded = open;
  byId("sidebar").classList.toggle("shown", open);
}

function startChat() {
  const workspace = new Workspace({
    onChange: () => sidebar.refresh().then(searchAgain),
    onLayout: () => {
      showMenu(false);
      sidebar.draw();
    },
  });
  const sidebar = new Sidebar(workspace);
  const searchAgain = startSearch(workspace, (conversation) => sidebar.nameOf(conversation));
  workspace.restore();
  sidebar.refresh();
  addEventListener("hashchange", () => workspace.restore());
  addEventListener("focus", () => sidebar.refresh());
}

// The first try has no key, since a host may know its users by a cookie.
async function enter() {
  const [chat, operator] = await Promise.allSettled([api.sessions(1, 0), api.statistics()]);
  const admitted = !chat.reason || !operator.reason;
  byId("sign-in").hidden = admitted;
  byId("app").hidden = !admitted;
  if (!admitted) return refuse(chat.reason);
  byId("sign-out").hidden = !api.hasKey();
  byId("views").hidden = Boolean(chat.reason || operator.reason);
  showView(chat.reason ? "operator" : "chat");
  if (!chat.reason) startChat();
  if (!operator.reason) watch(operator.value);
}

function refuse({ status, message }) {
  if (status === 401 || status === 403) {
    message = api.hasKey() ? "The server does not know this key." : "";
    api.forgetKey();
  }
  byId("sign-in-error").textContent = message;
  byId("sign-in").inert = false;
  byId("key").focus();
  byId("key").select();
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) return refuse({ message: "A key has only ASCII characters." });
  byId("sign-in").inert = true;
  api.setKey(key);
  enter();
};
byId("sign-out").onclick = () => {
  api.forgetKey();
  for (const name of Object.keys(sessionStorage))
    if (name.startsWith("draft ")) sessionStorage.removeItem(name);
  location.replace(location.pathname);
};
byId("menu").append(icon("menu"));
byId("menu").onclick = () => showMenu(byId("menu").ariaExpanded !== "true");
byId("show-chat").onclick = () => showView("chat");
byId("show-operator").onclick = () => showView("operator");
enter();
