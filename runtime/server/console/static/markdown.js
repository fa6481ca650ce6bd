// Shows a reply.

// Makes `element` show all of `text`. Call it again with the whole text as more of it arrives.
export function showMarkdown(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
