// Attachments. An image is painted on a canvas, since the page's policy allows no blob or data URL.

import { html } from "./dom.js";

export const ACCEPTED = "image/png,image/jpeg,image/gif,image/webp,application/pdf";
const MAX_SIDE = 640;

// `read` gives the bytes. Until an image is painted, and for a PDF, the name stands in.
export function thumbnail(name, type, read) {
  const element = html("span", { class: "file", dir: "auto", title: name }, name);
  async function paint() {
    const image = await createImageBitmap(await read());
    const scale = Math.min(MAX_SIDE / Math.max(image.width, image.height), 1);
    const [width, height] = [image.width, image.height].map((side) => Math.ceil(side * scale));
    const canvas = html("canvas", { width, height, role: "img", "aria-label": name });
    canvas.getContext("2d").drawImage(image, 0, 0, width, height);
    image.close();
    element.replaceChildren(canvas);
  }
  if (type.startsWith("image/")) paint().catch(() => element.append(" (cannot be shown)"));
  return element;
}

export function save(name, blob) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

export const toUpload = (name, blob) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name, url: reader.result });
    reader.onerror = () => reject(new Error(`${name} cannot be read.`));
    reader.readAsDataURL(blob);
  });
