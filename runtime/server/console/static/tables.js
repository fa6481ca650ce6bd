// The operator's tables: the turns that wait for a decision, and each tenant's tokens.

import * as api from "./api.js";
import { html } from "./dom.js";

const ROWS = 50;

const when = (time) =>
  new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

function table(title, columns, rows, { empty, hasMore }) {
  const line = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  const body = html("table", {}, line("th", columns), ...rows.map((cells) => line("td", cells)));
  return html(
    "section",
    { class: "card", "aria-label": title, tabindex: 0 },
    html("h2", {}, title),
    rows.length ? body : html("p", { class: "muted" }, empty),
    hasMore && html("p", { class: "muted" }, `These are the first ${ROWS}.`),
  );
}

export async function waitingTable() {
  const { turns, next_after } = await api.waiting(ROWS);
  const rows = turns.flatMap(({ tenant, user, conversation, pending }) =>
    pending.map((call) => [tenant, user, conversation, call.name, call.by, when(call.expires_at)]),
  );
  const columns = ["Tenant", "User", "Conversation", "Tool", "Decided by", "Expires"];
  const notes = { empty: "No turn is waiting.", hasMore: next_after !== null };
  return table("Waiting for a decision", columns, rows, notes);
}

function share({ used, quota: { tokens, per } }) {
  const meter = html("meter", { value: used, max: tokens, high: 0.9 * tokens, optimum: 0 });
  return html("span", {}, meter, `${used.toLocaleString()} of ${tokens.toLocaleString()} a ${per}`);
}

export async function usageTable() {
  const { tenants, next_offset } = await api.usage(ROWS);
  const rows = tenants.map(({ tenant, today, this_month, quota }) => [
    tenant,
    today.toLocaleString(),
    this_month.toLocaleString(),
    quota ? share(quota) : "None",
  ]);
  const notes = { empty: "No model was called this month.", hasMore: next_offset !== null };
  return table("Tokens by tenant", ["Tenant", "Today", "This month", "Quota"], rows, notes);
}
