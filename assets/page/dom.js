// Small things that every widget needs. Text always goes in as text, never as markup.

export function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  if (tag === "button") element.type = "button";
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children);
  return element;
}

const ICONS = {
  brush: "M20 4 11 13M11 13c-3-1-5 1-5 3s-1 3-3 4c5 1 10 0 9-6z",
  eraser: "m14 4 7 7-9 9H7l-4-4zM9 9l7 7M12 20h9",
  rectangle: "M4 5h16v14H4z",
  lasso: "M8 16C1 13 3 4 12 4s11 10 2 12c-2 .5-4 .5-6 0zM8 16c-1 2 0 4 2 5",
  object: "m10 10 11 4-5 2-2 5zM6 6 4 4M10 6V3M6 10H3M14 6l2-2M6 14l-2 2",
  move: "M12 3v18M3 12h18M9 6l3-3 3 3M9 18l3 3 3-3M6 9l-3 3 3 3M18 9l3 3-3 3",
  undo: "M8 5 3 10l5 5M3 10h12a5 5 0 0 1 0 10h-3",
  redo: "m16 5 5 5-5 5M21 10H9a5 5 0 0 0 0 10h3",
  fullscreen: "M4 9V4h5M15 4h5v5M20 15v5h-5M9 20H4v-5",
  download: "M12 4v11M7 10l5 5 5-5M4 20h16",
  more: "m7 10 5 5 5-5",
  close: "m6 6 12 12M18 6 6 18",
  picture: "M3 5h18v14H3zM3 16l5-5 5 5 3-3 5 5M16 9h.1",
};

export function icon(name) {
  const holder = make("span", { class: "icon", "aria-hidden": "true" });
  holder.innerHTML = `<svg viewBox="0 0 24 24"><path d="${ICONS[name]}"/></svg>`;
  return holder;
}

// A button of a toolbar. It shows its label if it has no icon.
export function toolButton(label, onclick, { image, key, hint } = {}) {
  const title = `${hint ?? label}${key ? ` (${key})` : ""}`;
  return make("button", { "aria-label": label, title, onclick }, image ? icon(image) : label);
}

export function setPressed(button, isPressed) {
  button.setAttribute("aria-pressed", String(isPressed));
}

export function isShown(element) {
  return element.checkVisibility();
}

// Scrolls to what has just changed, since its column may be scrolled elsewhere.
export function reveal(element) {
  element.scrollIntoView({ block: "nearest" });
  if (element.matches(".picture-box")) element.animate({ opacity: [0.3, 1] }, 500);
}

export function isTyping(event) {
  return Boolean(event.target.closest?.("textarea, input:not([type=range], [type=radio], [type=checkbox])"));
}

// Calls `show` with a prop's JSON, now and whenever Gradio sets it.
export function follow({ props, watch }, name, show) {
  const read = () => show(JSON.parse(props[name] ?? "null"));
  watch(name, read);
  read();
}

export function inputAddress(kind, digest) {
  return `studio/${kind}/${encodeURIComponent(digest)}`;
}
