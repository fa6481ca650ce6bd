// A line chart of the last minute.

import { html, svg } from "./dom.js";

const SPAN = 60_000;
const GAP = 5000;
const COLOURS = 9;

// An even number at or above `value`, so that the middle line has a round label too.
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 2) / 2));
  return 2 * unit * Math.ceil(Math.max(value, 2) / (2 * unit));
}

export class Chart {
  #samples = [];
  #colours = new Map();

  constructor(title, { format = String, empty }) {
    this.format = format;
    this.empty = empty;
    this.axis = html("div", { class: "axis muted", "aria-hidden": "true" });
    this.plot = svg("svg", {
      viewBox: "0 0 100 100",
      preserveAspectRatio: "none",
      "aria-hidden": "true",
    });
    this.legend = html("ul", { class: "legend" });
    const times = html(
      "div",
      { class: "times muted" },
      html("span", {}, "1 min ago"),
      html("span", {}, "now"),
    );
    this.element = html(
      "figure",
      { class: "card chart" },
      html("figcaption", {}, title),
      this.axis,
      this.plot,
      times,
      this.legend,
    );
  }

  // `values` is a Map from a line's name to its value now.
  add(values) {
    const now = performance.now();
    this.#samples = [
      ...this.#samples.filter(({ time }) => now - time < SPAN),
      { time: now, values },
    ];
    this.#assignColours(new Set(this.#samples.flatMap((sample) => [...sample.values.keys()])));
    const top = ceiling(
      Math.max(0, ...this.#samples.flatMap((sample) => [...sample.values.values()])),
    );
    const lines = [...this.#colours];
    this.axis.replaceChildren(
      ...[top, top / 2, 0].map((value) => html("span", {}, this.format(value))),
    );
    this.plot.replaceChildren(
      svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
      ...lines.map(([name, colour]) =>
        svg("path", { class: `line c${colour}`, d: this.#path(name, now, top) }),
      ),
    );
    const entries = lines.map(([name, colour]) =>
      html(
        "li",
        {},
        html("i", { class: `c${colour}` }),
        html("span", {}, name),
        html("b", {}, values.has(name) ? this.format(values.get(name)) : "–"),
      ),
    );
    this.legend.replaceChildren(
      ...(entries.length ? entries : [html("li", { class: "muted" }, this.empty)]),
    );
  }

  // A line keeps its colour for as long as it is in view.
  #assignColours(names) {
    for (const name of this.#colours.keys()) if (!names.has(name)) this.#colours.delete(name);
    for (const name of names) {
      if (this.#colours.has(name)) continue;
      const taken = new Set(this.#colours.values());
      const free = [...Array(COLOURS).keys()].find((colour) => !taken.has(colour));
      this.#colours.set(name, free ?? this.#colours.size % COLOURS);
    }
  }

  #path(name, now, top) {
    let last = -Infinity;
    return this.#samples
      .filter(({ values }) => values.has(name))
      .map(({ time, values }) => {
        const pen = time - last < GAP ? "L" : "M";
        last = time;
        return `${pen}${100 - (100 * (now - time)) / SPAN} ${100 - (100 * values.get(name)) / top}h0`;
      })
      .join("");
  }
}
