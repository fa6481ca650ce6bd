// Shows what the caller may see: conversations, the operator's view, or both.

import * as api from "./api.js";
import { address, byId, icon } from "./dom.js";
import { Feed } from "./feed.js";
import { watch } from "./operator.js";
import { startSearch } from "./search.js";
import { Sidebar } from "./sidebar.js";
import { admit, checkOwner } from "./sign-in.js";
import { Workspace } from "./workspace.js";

function showView(name) {
  for (const view of ["chat", "operator"]) {
    byId(view).hidden = view !== name;
    byId(`show-${view}`).ariaPressed = view === name;
  }
  byId("menu").hidden = name !== "chat";
  const now = address();
  if (name === "chat") now.delete("view");
  else now.set("view", name);
  history.replaceState(null, "", `#${now}`);
}

function showMenu(open) {
  byId("menu").ariaExpanded = open;
  byId("sidebar").classList.toggle("shown", open);
}

function startChat() {
  const feed = new Feed();
  const workspace = new Workspace(feed, () => {
    showMenu(false);
    sidebar.draw();
  });
  const sidebar = new Sidebar(workspace);
  const searchAgain = startSearch(workspace);
  feed.addEventListener("ready", () => {
    checkOwner();
    sidebar.refresh();
    searchAgain();
  });
  feed.addEventListener("change", ({ detail }) => {
    sidebar.apply(detail);
    if (detail.kind === "deleted" || detail.kind === "renamed") searchAgain();
  });
  workspace.restore();
  addEventListener("hashchange", () => workspace.restore());
}

byId("menu").append(icon("menu"));
byId("menu").onclick = () => showMenu(byId("menu").ariaExpanded !== "true");
byId("show-chat").onclick = () => showView("chat");
byId("show-operator").onclick = () => showView("operator");

const { mayChat, statistics } = await admit();
byId("app").hidden = false;
byId("sign-out").hidden = !api.hasKey();
byId("views").hidden = !(mayChat && statistics);
showView(statistics && (!mayChat || address().get("view") === "operator") ? "operator" : "chat");
if (mayChat) startChat();
if (statistics) watch(statistics);
