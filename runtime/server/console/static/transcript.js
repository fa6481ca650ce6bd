// The turns of one conversation: pages of its history, and then its feed.

import * as api from "./api.js";
import { html } from "./dom.js";
import { longestMatch, markWithin, patternOf, unmarkWithin } from "./marks.js";
import { TurnView } from "./turn.js";

const PAGE_TURNS = 20;
const MAX_PAGE_TURNS = 200;
const NEAR_END = 16;

export class Transcript {
  views = [];
  isLoaded = false;
  #olderThan = null;
  // The turn that was drawn from the history, and that the feed is yet to replay to its end.
  #replayed = null;
  #pinned = true;
  #paging = Promise.resolve();

  // `onError` gets a failed read, and `closed` is a signal.
  constructor(conversation, { feed, actions, closed, onChange, onDeleted, onError }) {
    Object.assign(this, { conversation, feed, actions, closed, onChange, onDeleted, onError });
    this.older = html(
      "button",
      { class: "quiet older", hidden: true, click: () => this.#page(() => this.#loadOlder()) },
      "Show older messages",
    );
    this.turns = html("div", { role: "log" });
    this.empty = html(
      "div",
      { class: "empty", hidden: true },
      html("h3", {}, "Start a conversation"),
      html("p", { class: "muted" }, "It remembers what you say here, and nothing from any other."),
    );
    const parts = [this.older, this.turns, this.empty];
    this.element = html("div", { class: "transcript", tabindex: 0 }, ...parts);
    this.#keepAtEnd();
    closed.addEventListener("abort", () => feed.unfollow(conversation));
  }

  load() {
    this.feed.unfollow(this.conversation);
    this.isLoaded = false;
    this.#page(async () => {
      const views = await this.#read(PAGE_TURNS);
      if (!views) return;
      this.isLoaded = this.#pinned = true;
      this.#show(views);
      // The last turn can run again or gain a reply, so the feed begins with it.
      const first = views.find((view) => view.open) ?? views.at(-1);
      this.#replayed = first?.open ? null : first;
      this.feed.follow(this.conversation, (first?.number ?? 1) - 1, (event) => this.#apply(event));
    });
  }

  // Shows a question that the server has taken, in case its answer came before the feed's word.
  expect(turn, question, replaces) {
    this.#pinned = true;
    if (turn > (this.views.at(-1)?.number ?? 0)) this.#begin({ turn, question, replaces });
  }

  // Scrolls to a search's hit, and marks it.
  goTo(hit) {
    this.#page(async () => {
      for (let gap; (gap = this.views[0]?.number - hit.turn) > 0 && this.#olderThan;)
        if (!(await this.#loadOlder(Math.min(gap + 1, MAX_PAGE_TURNS)))) return;
      const said = this.views.find((each) => each.number === hit.turn)?.find(hit);
      if (!said) return this.onError(new Error("That message was not found."));
      // Messages above it change their height as they take their form.
      await Promise.all(this.views.map((view) => view.settled()));
      unmarkWithin(this.turns);
      said.element.classList.add("found");
      const pattern = patternOf(hit.matches);
      const at = Math.max(said.text.indexOf(hit.text), 0) + longestMatch(hit.text, pattern);
      const earlier = said.text.slice(0, at).match(pattern)?.length ?? 0;
      const marks = markWithin(said.element, pattern);
      this.#pinned = false;
      (marks[earlier] ?? marks.at(-1) ?? said.element).scrollIntoView({ block: "center" });
    });
  }

  // One at a time, so that no page is added twice.
  #page(work) {
    this.#paging = this.#paging.then(work);
  }

  async #read(limit, before) {
    const page = await api.messages(this.conversation, limit, before).catch(this.onError);
    if (!page || this.closed.aborted) return null;
    this.#olderThan = page.next_before;
    const turns = Map.groupBy(page.messages, (message) => message.turn);
    return [...turns.values()].map((messages) => TurnView.fromMessages(messages, this.actions));
  }

  // Returns whether the page was read.
  async #loadOlder(turns = PAGE_TURNS) {
    const views = this.#olderThan && (await this.#read(turns, this.#olderThan));
    if (!views) return false;
    const { element } = this;
    const fromEnd = element.scrollHeight - element.scrollTop;
    this.#show([...views, ...this.views]);
    element.scrollTop = element.scrollHeight - fromEnd;
    return true;
  }

  #show(views) {
    for (const view of this.views) if (!views.includes(view)) view.element.remove();
    // Those that stay are not moved, which would lose their focus and their selection.
    const { children } = this.turns;
    for (const [at, { element }] of views.entries())
      if (children[at] !== element) this.turns.insertBefore(element, children[at]);
    this.views = views;
    this.empty.hidden = views.length > 0;
    this.older.hidden = !this.#olderThan;
    this.onChange();
  }

  #begin({ turn, question, replaces }) {
    const view = new TurnView(turn, this.actions);
    if (question) view.ask(question);
    const earlier = this.views.filter(({ number }) => number < (replaces ?? turn));
    this.#show([...earlier, view, ...this.views.filter(({ number }) => number > turn)]);
  }

  #apply({ kind, data }) {
    if (kind === "deleted") {
      this.#olderThan = this.#replayed = null;
      this.#show([]);
      return this.onDeleted();
    }
    const view = this.views.find(({ number }) => number === data.turn);
    if (view && view === this.#replayed) {
      if (kind !== "end") return;
      this.#replayed = null;
      if (data.status !== view.status) this.load();
    } else if (kind === "turn") {
      // A later turn that we show may have replaced it already.
      if (view || data.turn > (this.views.findLast((each) => !each.open)?.number ?? 0))
        this.#begin(data);
    } else if (view?.open) {
      view.apply({ kind, data });
      if (kind === "end") this.onChange();
    } else if (view) {
      this.load(); // A turn that had ended is tried again, or has gained a reply.
    }
  }

  // The latest text stays in view as things grow or shrink, unless the reader has scrolled up.
  #keepAtEnd() {
    const { element } = this;
    let last = 0;
    element.onscroll = () => {
      const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < NEAR_END;
      if (atEnd || element.scrollTop < last) this.#pinned = atEnd;
      last = element.scrollTop;
    };
    const sizes = new ResizeObserver(() => {
      if (this.#pinned) element.scrollTop = element.scrollHeight;
    });
    sizes.observe(element);
    sizes.observe(this.turns);
    this.closed.addEventListener("abort", () => sizes.disconnect());
  }
}
