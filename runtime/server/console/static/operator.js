// The operator's view: the server's statistics, asked for once a second.

import * as api from "./api.js";
import { Chart } from "./chart.js";
import { byId, html } from "./dom.js";

const PERIOD = 1000;

const count = (value) => value.toLocaleString();
const time = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${+(ms / 1000).toFixed(1)} s`);
const tile = ([label, value]) =>
  html(
    "div",
    { class: "card" },
    html("dt", { class: "muted" }, label),
    html("dd", {}, count(value)),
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
  const slots = new Chart("Slots", { format: count });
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
  byId("operator").replaceChildren(notice, tiles, charts);

  function draw(now) {
    notice.textContent = "";
    tiles.replaceChildren(
      ...Object.entries({
        "Slots in use": now.running,
        "Waiting for a slot": now.waiting,
        "Open turns": now.open_turns,
        "Sessions in memory": now.sessions,
        "Completed turns": now.turns.completed ?? 0,
        "Failed turns": now.turns.failed ?? 0,
      }).map(tile),
    );
    slots.add(new Map([["In use", now.running]]));
    const waiting = new Map(now.tenants.map((each) => [each.tenant, each.waiting]));
    const rest = now.waiting - now.tenants.reduce((sum, each) => sum + each.waiting, 0);
    if (rest > 0) waiting.set("(all others)", rest);
    queues.add(waiting);
    firstText.add(spread(now.first_text));
    duration.add(spread(now.duration));
  }

  async function poll() {
    if (!document.hidden)
      await api.statistics().then(draw, (error) => (notice.textContent = error.message));
    setTimeout(poll, PERIOD);
  }

  draw(first);
  setTimeout(poll, PERIOD);
}
