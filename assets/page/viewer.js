// A tab's pictures: one large, the rest in a strip. Its value lists them, and `answer` is the live preview.

import { follow, icon, isShown, isTyping, make, setPressed, toolButton } from "./dom.js";
import { fillingStarts } from "./pending.js";
import { InputImage, Viewport, leaveFullscreen } from "./viewport.js";

const CANVAS = Symbol("canvas");
const viewers = new Map(); // by the id of their block

export function mount(gradio, settings) {
  viewers.set(gradio.element.closest(".block").id, new Viewer(gradio, settings));
}

// For Reuse: the seed of the picture in view, or else of the last one.
export function seedOf(id, seed) {
  const { current, pictures } = viewers.get(id);
  return current?.seed ?? pictures.findLast((picture) => picture.seed !== null)?.seed ?? seed;
}

class Viewer {
  pictures = [];
  tiles = new Map(); // by a picture's name
  preview = null;
  chosen = null; // a picture, or CANVAS. Without one, the view follows the newest.
  split = 0.5;

  constructor(gradio, settings) {
    Object.assign(this, { gradio, settings, stage: gradio.element.closest(".stage") });
    this.chosen = settings.hasCanvas ? CANVAS : null;
    this.stage.classList.toggle("takes-drops", Boolean(settings.takesDrops));
    this.viewport = new Viewport({ margin: 8, onchange: () => this.place() });
    this.layOut();
    this.listen();
    follow(gradio, "value", (value) => this.list(value));
    follow(gradio, "answer", (source) => this.showPreview(source));
  }

  layOut() {
    const { sends, hint, hasCanvas } = this.settings;
    this.image = make("img", { class: "chequered", draggable: "false", onload: () => this.loaded() });
    this.before = make("div", { class: "before", hidden: true });
    this.divider = make("input", { type: "range", max: 1, step: 0.005, class: "divider" });
    this.divider.ariaLabel = "Before and after";
    this.divider.addEventListener("input", () => this.compareAt(this.divider.valueAsNumber));
    this.viewport.surface.append(this.image, this.before, this.divider, this.emptyState(hint));
    this.caption = make("p", { class: "caption" });
    this.compare = toolButton("Compare", () => this.toggleCompare(), { key: "C" });
    this.download = make("a", { "aria-label": "Download", title: "Download" }, icon("download"));
    this.downloadAs = toolButton("Download as", null, { image: "more", hint: "Download as JPEG or WebP, under another name, or as a zip" });
    this.sends = Object.entries(sends).map(([task, label]) => toolButton(label, () => this.send(task)));
    const left = make("div", { class: "group" }, ...this.sends);
    const right = make("div", { class: "group" }, this.compare, this.download, this.downloadAs, ...this.viewport.buttons());
    const toolbar = make("div", { class: "toolbar" }, left, right);
    this.canvasTile = this.tile("Canvas", icon("brush"), () => this.choose(CANVAS));
    this.previewTile = this.tile("Drawing", make("img", { alt: "" }), () => this.choose(null));
    this.strip = make("div", { class: "strip" });
    const row = make("div", { class: "strip-row" }, hasCanvas ? this.canvasTile : "", this.strip);
    const view = make("div", { class: "view" }, toolbar, this.viewport.surface, this.caption);
    this.gradio.element.append(view, row);
  }

  emptyState(hint = "") {
    const tries = [...this.stage.closest(".workspace").querySelectorAll(".examples button")];
    const copies = tries.map((button) => make("button", { onclick: () => button.click() }, button.textContent));
    return make("div", { class: "empty" }, make("p", {}, hint), ...copies);
  }

  tile(caption, content, onclick) {
    return make("button", { class: "tile", title: caption, onclick }, content, make("span", {}, caption));
  }

  listen() {
    this.stage.addEventListener("show-canvas", () => this.choose(CANVAS));
    // An example fills the canvas while its job is on the way, and that job is still to be shown.
    this.stage.addEventListener("canvas-filled", () => {
      if (this.isTrying) this.isTrying = false;
      else this.choose(CANVAS);
    });
    this.stage.closest(".workspace").addEventListener("click", ({ target }) => {
      // The view stays until the job has something to show, as it may be refused.
      if (target.closest(".generate, .examples button")) this.awaited = true;
      if (target.closest(".examples button")) this.isTrying = true;
      const input = target.closest("[data-large]");
      if (input) this.choose(inputPicture(input));
    });
    // An input that is shown large follows its box.
    new MutationObserver(() => {
      const { block, index } = this.chosen ?? {};
      if (!block) return;
      this.chosen = inputPicture(block.querySelectorAll("[data-large]")[index]);
      this.show();
    }).observe(this.stage.closest(".workspace").querySelector(".settings"), {
      subtree: true,
      childList: true,
      attributeFilter: ["data-large"],
    });
    const step = (by) => {
      const index = this.pictures.findIndex((picture) => picture.name === this.current?.name);
      if (this.pictures[index + by]) this.choose(this.pictures[index + by]);
    };
    const keys = {
      ...this.viewport.keys(),
      c: () => this.toggleCompare(),
      arrowleft: () => step(-1),
      arrowright: () => step(1),
    };
    document.addEventListener("keydown", (event) => {
      const action = keys[event.key?.toLowerCase()];
      const isTaken = isTyping(event) || event.target.matches?.("input, [role=tab]");
      if (event.ctrlKey || event.metaKey || event.altKey || isTaken) return;
      if (action && isShown(this.viewport.surface)) action();
    });
  }

  list(value) {
    const { pictures = [], asked = null, deleted = 0 } = value ?? {};
    const names = new Set(pictures.map((picture) => picture.name));
    const isNew = pictures.length && !this.tiles.has(pictures.at(-1).name);
    const wasDeleted = deleted !== this.deleted && this.chosen?.name && !names.has(this.chosen.name);
    if (wasDeleted) this.chosen = null;
    if (isNew) this.arrived();
    if (asked && asked[1] !== this.asked) {
      this.chosen = pictures.findLast((picture) => picture.job === asked[0]) ?? this.chosen;
    }
    Object.assign(this, { pictures, deleted, asked: asked?.[1] });
    const tileOf = (picture) => {
      const thumbnail = make("img", { alt: "", loading: "lazy", src: picture.thumbnail });
      return this.tile(picture.prompt || picture.details, thumbnail, () => this.choose(picture));
    };
    this.tiles = new Map(pictures.map((p) => [p.name, this.tiles.get(p.name) ?? tileOf(p)]));
    const { scrollLeft } = this.strip;
    this.strip.replaceChildren(...this.tiles.values(), this.previewTile);
    this.strip.scrollLeft = scrollLeft;
    this.show();
  }

  showPreview(source) {
    if (source && !this.preview) this.arrived();
    if (source) this.previewTile.querySelector("img").src = source;
    this.preview = source && { source, prompt: "Live preview", isPreview: true };
    this.show();
  }

  arrived() {
    if (this.awaited) this.chosen = null;
    this.awaited = this.isTrying = false;
  }

  choose(chosen) {
    Object.assign(this, { chosen, awaited: false });
    this.show();
  }

  show() {
    const newest = this.preview ?? this.pictures.at(-1);
    const isCanvas = this.chosen === CANVAS || (this.settings.hasCanvas && !(this.chosen ?? newest));
    const picture = isCanvas ? null : (this.chosen ?? newest);
    const isOther = picture?.source !== this.current?.source;
    this.current = picture;
    this.stage.dataset.view = isCanvas ? "canvas" : picture ? "picture" : "empty";
    this.viewport.surface.classList.toggle("vacant", !picture);
    this.previewTile.hidden = !this.preview;
    const pressed = isCanvas ? this.canvasTile : picture?.isPreview ? this.previewTile : this.tiles.get(picture?.name);
    for (const tile of [this.canvasTile, this.previewTile, ...this.tiles.values()]) setPressed(tile, tile === pressed);
    if (!picture || !isOther) return;
    if (pressed) reveal(pressed, this.strip);
    this.image.alt = picture.isPreview ? "Live preview" : "The picture in view";
    this.image.src = picture.source;
    this.caption.replaceChildren(make("span", {}, picture.prompt), make("small", {}, picture.details ?? ""));
    this.caption.title = picture.prompt;
    for (const button of this.sends) button.disabled = !picture.name;
    Object.assign(this.download, { href: picture.source, download: picture.name ?? "" });
    this.download.hidden = Boolean(picture.isPreview);
    this.downloadAs.dataset.download = picture.name ?? "";
    this.downloadAs.hidden = !picture.name;
    this.compare.hidden = !picture.before;
    this.showBefore();
  }

  // The zoom stays from one picture to the next of its size, so that they can be compared.
  loaded() {
    const { viewport, image } = this;
    const bounds = [0, 0, image.naturalWidth, image.naturalHeight];
    const isSameSize = String(bounds) === String(viewport.bounds);
    viewport.bounds = bounds;
    viewport.surface.classList.toggle("preview", Boolean(this.current?.isPreview));
    if (isSameSize) this.place();
    else viewport.fit();
  }

  toggleCompare() {
    this.isComparing = !this.isComparing;
    this.showBefore();
  }

  showBefore() {
    const before = this.isComparing ? this.current?.before : null;
    setPressed(this.compare, Boolean(before));
    this.before.hidden = this.divider.hidden = !before;
    const attributes = { alt: "Before", class: "chequered", onload: () => this.place() };
    this.original = before && new InputImage(before.digest, this.settings.screenSide, attributes);
    this.before.replaceChildren(this.original?.element ?? "");
    this.compareAt(this.split);
  }

  compareAt(split) {
    this.split = this.divider.value = split;
    this.viewport.surface.style.setProperty("--split", split);
    this.place();
  }

  place() {
    const { viewport, original } = this;
    viewport.place(this.image, viewport.bounds);
    if (!original) return;
    const [left, top, right, bottom] = this.current?.before?.margins ?? [0, 0, 0, 0];
    viewport.place(original.element, [left, top, viewport.bounds[2] - right, viewport.bounds[3] - bottom]);
    original.sharpen();
  }

  send(task) {
    leaveFullscreen();
    fillingStarts();
    this.gradio.trigger("click", { action: task, subject: this.current.name });
  }
}

function inputPicture(button) {
  if (!button) return null;
  const block = button.closest(".block");
  const index = [...block.querySelectorAll("[data-large]")].indexOf(button);
  return { source: button.dataset.large, prompt: button.title, block, index };
}

// scrollIntoView would also move the page.
function reveal(tile, strip) {
  const least = tile.offsetLeft + tile.offsetWidth - strip.clientWidth;
  strip.scrollLeft = Math.min(Math.max(strip.scrollLeft, least + 4), tile.offsetLeft - 4);
}
