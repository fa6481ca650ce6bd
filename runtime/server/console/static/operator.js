// The operator's view: the server's statistics, asked for once a second.

import * as api from "./api.js";
import { Chart } from "./chart.js";
import { byId, html } from "./dom.js";
import { usageTable, waitingTable } from "./tables.js";

const PERIOD = 1000;
// The tables are read from the database, and so less often.
const TABLE_PERIOD = 10_000;

const count = (value) => value.toLocaleString();
const time = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${+(ms / 1000).toFixed(1)} s`);
const tile = ([label, value, most]) =>
  html(
    "div",
    { class: "card" },
    html("dt", { class: "muted" }, label),
    html("dd", {}, count(value), most && html("small", { class: "muted" }, ` of ${count(most)}`)),
  );
const spread = (seconds) =>
  new Map(
    seconds
      ? [
          ["Median", seconds.p50 * 1000],
          ["95th percentile", seconds.p95 * 1000],
        ]
      : [],
  );

export function watch(first) {
  const latency = { format: time, empty: "None in the last minute." };
  const slots = new Chart("Slots, by tenant", { format: count });
  const queues = new Chart("Waiting for a slot, by tenant", {
    format: count,
    empty: "No tenant has work now.",
  });
  const firstText = new Chart("Time to first text", latency);
  const duration = new Chart("Time to complete a turn", latency);
  const notice = html("p", { class: "notice", role: "alert" });
  const tiles = html("dl", { class: "tiles" });
  const charts = html(
    "div",
    { class: "charts" },
    ...[slots, queues, firstText, duration].map((chart) => chart.element),
  );
  const refusals = html("p", { class: "refusals muted" });
  const tables = html("div", { class: "tables" });
  byId("operator").replaceChildren(notice, tiles, refusals, charts, tables);

  function draw(now) {
    notice.textContent = "";
    const refused = Object.entries(now.refusals);
    tiles.replaceChildren(
      ...[
        ["Workers", now.workers],
        ["Slots in use", now.running, now.capacity.running],
        ["Waiting for a slot", now.waiting],
        ["Open turns", now.open_turns, now.capacity.open_turns],
        ["Sessions in memory", now.sessions, now.capacity.sessions],
        ["Completed turns", now.turns.completed ?? 0],
        ["Failed turns", now.turns.failed ?? 0],
        ["Refused", refused.reduce((sum, [, times]) => sum + times, 0)],
      ].map(tile),
    );
    const reasons = refused.map(([code, times]) => `${code} ${count(times)}`);
    refusals.textContent = reasons.length ? `Refused: ${reasons.join(", ")}` : "";
    slots.add(
      new Map([
        ["In use", now.running],
        ...now.slots.map((each) => [`· ${each.tenant}`, each.running]),
      ]),
    );
    const waiting = new Map(now.tenants.map((each) => [each.tenant, each.waiting]));
    const rest = now.waiting - now.tenants.reduce((sum, each) => sum + each.waiting, 0);
    if (rest > 0) waiting.set("(all others)", rest);
    queues.add(waiting);
    firstText.add(spread(now.first_text));
    duration.add(spread(now.duration));
  }

  let tablesAt = -Infinity;

  async function refresh() {
    draw(await api.statistics());
    if (byId("operator").hidden) tablesAt = -Infinity;
    else if (performance.now() - tablesAt > TABLE_PERIOD) {
      tables.replaceChildren(...(await Promise.all([waitingTable(), usageTable()])));
      tablesAt = performance.now();
    }
  }

  async function poll() {
    if (!document.hidden) await refresh().catch((error) => (notice.textContent = error.message));
    setTimeout(poll, PERIOD);
  }

  draw(first);
  poll();
}
