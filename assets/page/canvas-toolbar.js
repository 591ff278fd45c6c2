// The canvas's buttons and keys.

import { isShown, isTyping, make, setPressed, toolButton } from "./dom.js";

const TOOLS = {
  brush: { label: "Brush", key: "B" },
  eraser: { label: "Eraser", key: "E" },
  rectangle: { label: "Rectangle", key: "R", hint: "Rectangle; Alt takes away" },
  lasso: { label: "Lasso", key: "L", hint: "Lasso; Alt takes away" },
  object: { label: "Select an object", key: "O", hint: "Click an object; Alt takes away" },
  move: { label: "Move", key: "H, or hold Space" },
};

export class Toolbar {
  constructor(canvas) {
    this.canvas = canvas;
    const { viewport, pictures, masks } = canvas;
    this.tools = Object.entries(TOOLS).map(([name, { label, ...look }]) => {
      return [name, toolButton(label, () => canvas.setTool(name), { image: name, ...look })];
    });
    // In powers of two, so that small sizes are as easy to set as large ones.
    this.size = make("input", { type: "range", min: 0, step: 0.05, "aria-label": "Brush size", title: "Brush size ([ and ])" });
    this.size.addEventListener("input", () => canvas.setSize(2 ** this.size.valueAsNumber));
    this.sizeText = make("span", { class: "size" });
    this.undo = toolButton("Undo", () => canvas.undo(), { image: "undo", key: "Ctrl+Z" });
    this.redo = toolButton("Redo", () => canvas.redo(), { image: "redo", key: "Ctrl+Shift+Z" });
    this.invert = toolButton("Invert", () => canvas.toggleInvert(), { key: "I" });
    this.clear = toolButton("Clear", () => canvas.clear(), { hint: "Clear the mask" });
    this.hide = toolButton("Hide", () => canvas.toggleMask(), { hint: "Hide the mask", key: "M" });
    this.remove = toolButton("Remove the picture", () => canvas.setPicture(null), { image: "close" });
    const open = toolButton("Open a picture", () => pictures.choose(), { image: "picture" });
    const file = toolButton("Mask file", () => masks.choose(), { hint: "Add a mask from a file" });
    const group = (...parts) => make("div", { class: "group" }, ...parts);
    this.top = make(
      "div",
      { class: "toolbar" },
      group(...this.tools.map(([, button]) => button)),
      group(this.size, this.sizeText),
      group(this.undo, this.redo),
      group(open, this.remove),
      group(...viewport.buttons()),
    );
    const mask = group(this.invert, this.clear, this.hide, file);
    this.bottom = make("div", { class: "toolbar" }, mask, canvas.outpaint.numbers);
    this.#listen();
  }

  show() {
    const { painting, undone, tool, size, element } = this.canvas;
    const { picture } = painting;
    for (const [name, button] of this.tools) {
      setPressed(button, name === tool);
      button.disabled = !picture;
    }
    this.size.max = Math.log2(this.canvas.mostSize);
    this.size.value = Math.log2(size);
    this.sizeText.textContent = `${size} px`;
    this.size.disabled = this.remove.disabled = this.hide.disabled = !picture;
    this.undo.disabled = !this.canvas.canUndo;
    this.redo.disabled = !undone.length;
    this.clear.disabled = !this.canvas.hasMask;
    setPressed(this.invert, painting.invert);
    setPressed(this.hide, element.classList.contains("unmasked"));
  }

  #listen() {
    const { canvas } = this;
    const keys = {
      ...canvas.viewport.keys(),
      ...Object.fromEntries(Object.entries(TOOLS).map(([name, { key }]) => [key[0].toLowerCase(), () => canvas.setTool(name)])),
      "[": () => canvas.setSize(Math.min(canvas.size - 1, canvas.size / 1.25)),
      "]": () => canvas.setSize(Math.max(canvas.size + 1, canvas.size * 1.25)),
      i: () => canvas.toggleInvert(),
      m: () => canvas.toggleMask(),
      " ": () => canvas.element.classList.add("panning"),
    };
    const withControl = { z: (event) => (event.shiftKey ? canvas.redo() : canvas.undo()), y: () => canvas.redo() };
    document.addEventListener("keydown", (event) => {
      if (isTyping(event) || !isShown(canvas.element)) return;
      // Some keyboards need AltGr, which counts as Ctrl and Alt, for the brackets.
      const hasControl = (event.ctrlKey && !event.altKey) || event.metaKey;
      const action = (hasControl ? withControl : keys)[event.key?.toLowerCase()];
      const pressesAButton = event.key === " " && !canvas.viewport.surface.matches(":hover");
      if (!action || pressesAButton) return;
      event.preventDefault();
      action(event);
    });
    const stopPanning = () => canvas.element.classList.remove("panning");
    document.addEventListener("keyup", (event) => event.key === " " && stopPanning());
    window.addEventListener("blur", stopPanning);
  }
}
