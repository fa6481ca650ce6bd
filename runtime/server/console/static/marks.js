// Marks the words that a search matched. The server names them as they stand in the text.

import { html } from "./dom.js";

// The words hold only letters, digits and marks, so none needs escaping. In a script with no
// spaces each is one character, and neighbours make one mark.
export function patternOf(matches) {
  const whole = (word) => (/^\w|\w$/.test(word) ? `(?<![a-zA-Z0-9])${word}(?![a-zA-Z0-9])` : word);
  const words = matches.toSorted((a, b) => b.length - a.length).map(whole);
  return new RegExp(`((?:${words.join("|") || "(?!)"})+)`, "gu");
}

export const longestMatch = (text, pattern) =>
  [...text.matchAll(pattern)].toSorted((a, b) => b[0].length - a[0].length)[0]?.index ?? 0;

export const marked = (text, pattern) =>
  text.split(pattern).map((part, at) => (at % 2 ? html("mark", {}, part) : part));

export function markWithin(element, pattern) {
  element.normalize();
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  for (const node of nodes) node.replaceWith(...marked(node.data, pattern));
  return [...element.querySelectorAll("mark")];
}

export function unmarkWithin(element) {
  for (const mark of element.querySelectorAll("mark")) mark.replaceWith(mark.textContent);
  element.querySelector(".found")?.classList.remove("found");
}
