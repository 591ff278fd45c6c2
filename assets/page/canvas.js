// The inpainting canvas. Its value is the picture with its strokes, and `answer` is the server's mask.

import { Toolbar } from "./canvas-toolbar.js";
import { follow, icon, make, reveal } from "./dom.js";
import { EarlierPaintings } from "./earlier-paintings.js";
import { MaskLayer } from "./mask-layer.js";
import { ObjectTool } from "./object-tool.js";
import { Outpaint } from "./outpaint.js";
import { Receiver } from "./receiving.js";
import { beginStroke } from "./strokes.js";
import { InputImage, Viewport } from "./viewport.js";

const BLANK = { picture: null, strokes: [], invert: false, outpaint: [0, 0, 0, 0] };
const PUT_ASIDE = "The last mask went with its picture. Undo brings both back.";
const MOST_LENGTH = 700_000; // of its value, which travels with each job and is kept in the browser

let mounted = null;

export function mount(gradio, settings) {
  mounted = new Canvas(gradio, settings);
}

// The other fields that shape the mask. Each answer says for which of their values it was made.
export function shapedBy(...values) {
  if (!mounted) return;
  mounted.mask.settings = JSON.stringify(values);
  mounted.draw();
}

export const canRedo = () => Boolean(mounted?.undone.length);

class Canvas {
  painting = BLANK;
  undone = []; // for Redo, functions that each do a step again
  earlier = new EarlierPaintings();
  tool = "brush";
  size = 32;
  live = null; // the stroke under the pointer

  constructor(gradio, settings) {
    Object.assign(this, { gradio, settings, stage: gradio.element.closest(".stage") });
    this.element = make("div", { class: "canvas" });
    const onchange = () => this.draw();
    this.viewport = new Viewport({ margin: 24, onchange, toolFor: (event) => this.toolFor(event) });
    this.mask = new MaskLayer(this.viewport);
    this.objects = new ObjectTool(this);
    this.outpaint = new Outpaint(this.viewport, settings.mostOutpaint, {
      ondrag: onchange,
      onchange: (outpaint) => this.change({ outpaint }),
    });
    this.receive();
    this.toolbar = new Toolbar(this);
    this.layOut();
    follow(gradio, "value", (value) => this.replaced({ ...BLANK, ...value }));
    follow(gradio, "answer", (answer) => answer && this.mask.add(answer).then(onchange));
    // The page reloads itself when the server is back, which may be in the middle of a stroke.
    window.addEventListener("beforeunload", () => this.live && this.finishLive());
  }

  receive() {
    const say = (text, isFault) => {
      this.say(text, isFault);
      if (text) this.reveal();
      if (isFault) reveal(this.message);
    };
    this.pictures = new Receiver(this.gradio.element, {
      label: "File for the picture",
      details: () => ({ role: "image" }),
      say,
      onkept: (picture) => {
        this.setPicture(picture);
        this.gradio.trigger("upload");
      },
    });
    this.masks = new Receiver(this.gradio.element, {
      label: "File for the mask",
      details: () => ({ role: "mask", picture: this.painting.picture }),
      say,
      onkept: ({ digest, name, notice }) => {
        const { invert } = this.painting;
        const isFull = invert && !this.hasStrokes;
        this.add({ tool: "file", digest, name, erase: invert }); // as the brush does, it adds to what is shown
        if (isFull) this.say("All of it is masked already. To invert a mask file, press Clear, add it, and press Invert.");
        else if (notice) this.say(notice);
      },
    });
    this.pictures.listenOn(this.stage);
  }

  layOut() {
    const { surface } = this.viewport;
    this.photo = make("div", { class: "photo" });
    this.regionText = make("span");
    this.region = make("div", { class: "region", hidden: true }, this.regionText);
    this.cursor = make("div", { class: "cursor" });
    this.message = make("p", { class: "message", role: "status" });
    this.note = make("p", { class: "message" });
    this.fault = make("p", { class: "message fault", role: "alert" });
    const tries = [...this.stage.closest(".workspace").querySelectorAll(".examples button")];
    const invitation = "Drop or paste a picture here, or click to open one";
    const empty = make(
      "div",
      { class: "empty" },
      make("button", { class: "open", onclick: () => this.pictures.choose() }, icon("picture"), invitation),
      ...tries.map((button) => make("button", { onclick: () => button.click() }, button.textContent)),
    );
    const stale = make("p", { class: "message updating" }); // its text is in the style
    const messages = make("div", { class: "over" }, stale, this.note, this.message, this.fault);
    surface.append(this.photo, this.mask.element, this.region, this.outpaint.frame, this.cursor, empty, messages);
    surface.addEventListener("pointermove", (event) => {
      const [x, y] = this.viewport.onSurface(event);
      Object.assign(this.cursor.style, { left: `${x}px`, top: `${y}px` });
    });
    this.element.append(this.toolbar.top, surface, this.toolbar.bottom, this.pictures.input, this.masks.input);
    this.gradio.element.append(this.element);
  }

  get hasStrokes() {
    return (this.painting.strokes.at(-1)?.tool ?? "clear") !== "clear";
  }

  get hasMask() {
    return this.hasStrokes || this.painting.invert;
  }

  get canUndo() {
    return this.painting.strokes.length > 0 || !this.earlier.isEmpty;
  }

  get mostSize() {
    const { width = 1024, height = 1024 } = this.painting.picture ?? {};
    return Math.min(4096, Math.max(2, Math.round(Math.max(width, height) / 2)));
  }

  say(text, isFault = false) {
    this.message.textContent = text;
    this.message.classList.toggle("fault", isFault);
  }

  reveal() {
    this.stage.dispatchEvent(new Event("show-canvas"));
  }

  // By a restore, an example or a picture that was sent here.
  replaced(painting) {
    this.pictures.cancel();
    this.startAnew();
    const isKept = JSON.stringify(painting) !== JSON.stringify(this.painting) && this.putAside();
    this.show(painting);
    if (isKept) this.say(PUT_ASIDE);
    this.stage.dispatchEvent(new Event("canvas-filled"));
  }

  // Nothing of one picture stays on for the next. What was set on an empty canvas was meant for it.
  setPicture(picture) {
    const before = this.painting.picture;
    const isRestocked = (this.isGone || this.mask.current?.error) && before?.digest === picture?.digest;
    this.pictures.cancel();
    this.startAnew();
    const isAnew = before && !isRestocked;
    const isKept = isAnew && this.putAside();
    this.change({ ...(isAnew ? BLANK : this.painting), picture });
    if (isKept) this.say(PUT_ASIDE);
    if (isRestocked) this.gradio.trigger("change"); // the value is the same, but the answer is not
    this.reveal();
  }

  // Returns whether there was work to keep.
  putAside() {
    const hasWork = this.hasStrokes || this.painting.outpaint.some(Boolean);
    if (hasWork) this.earlier.push(this.painting);
    return hasWork;
  }

  startAnew() {
    this.masks.cancel();
    this.objects.cancel();
    this.viewport.cancelTool();
    this.undone = [];
    this.element.classList.remove("unmasked");
    this.say("");
  }

  change(changes) {
    const painting = { ...this.painting, ...changes };
    const value = JSON.stringify(painting);
    if (value.length > MOST_LENGTH && value.length > this.gradio.props.value.length) {
      this.say("The mask has too many strokes. Undo some, or open the picture again.", true);
      this.draw();
      return false;
    }
    this.gradio.props.value = value;
    this.element.classList.remove("unmasked"); // so that no change goes unseen
    this.say("");
    this.show(painting);
    return true;
  }

  paint(strokes, changes = {}) {
    this.undone = [];
    return this.change({ strokes, ...changes });
  }

  add(stroke) {
    this.paint([...this.painting.strokes, stroke]);
  }

  // It also ends Invert, under which no strokes would mean all of the picture.
  clear() {
    const { strokes, invert } = this.painting;
    if (this.hasMask) this.paint([...strokes, { tool: "clear", wasInverted: invert }], { invert: false });
  }

  undo() {
    const { strokes, invert } = this.painting;
    const last = strokes.at(-1);
    if (!last) return this.undoPicture();
    const isClear = last.tool === "clear";
    this.undone.push(() => this.change({ strokes: [...this.painting.strokes, last], ...(isClear && { invert }) }));
    this.change({ strokes: strokes.slice(0, -1), ...(isClear && { invert: last.wasInverted ?? invert }) });
  }

  undoPicture() {
    if (this.earlier.isEmpty) return;
    const { painting, undone } = this;
    this.pictures.cancel();
    this.startAnew();
    const again = () => {
      this.objects.cancel();
      this.earlier.push(this.painting);
      this.change(painting);
    };
    this.undone = [...undone, again];
    this.change(this.earlier.pop());
  }

  redo() {
    this.undone.pop()?.();
  }

  toggleInvert() {
    this.change({ invert: !this.painting.invert });
  }

  toggleMask() {
    this.element.classList.toggle("unmasked");
    this.toolbar.show();
  }

  setTool(tool) {
    this.element.dataset.tool = this.tool = tool;
    this.toolbar.show();
  }

  setSize(size) {
    this.size = Math.min(Math.max(Math.round(size), 1), this.mostSize);
    this.toolbar.show();
    this.draw();
  }

  toolFor(press) {
    const { picture, invert } = this.painting;
    if (!picture || this.element.classList.contains("panning")) return null;
    this.reveal(); // so that no result takes the canvas away in mid-stroke
    const handle = this.outpaint.toolFor(press);
    if (handle || this.tool === "move") return handle;
    // Strokes are stored as they were before inverting, and the brush adds to what is shown.
    const erase = ((this.tool === "eraser") !== press.altKey) !== invert;
    if (this.tool === "object") return this.objects.toolFor(press, erase);
    const { viewport } = this;
    const options = { size: this.size, erase, pixel: 1 / viewport.scale };
    const { stroke, extend, finished } = beginStroke(this.tool, viewport.inWorld(press), options);
    const showLive = (live) => {
      this.live = live;
      this.draw();
    };
    showLive(stroke);
    this.finishLive = (end) => finished(end) && this.add(stroke);
    return {
      move(event) {
        const between = event.getCoalescedEvents?.() ?? [];
        for (const each of [...between, event]) extend(viewport.inWorld(each));
        showLive(stroke);
      },
      end: (event) => {
        showLive(null);
        this.finishLive(viewport.inWorld(event));
      },
      cancel: () => showLive(null),
    };
  }

  show(painting) {
    const { picture } = painting;
    const isOther = picture?.digest !== this.painting.picture?.digest || (picture && this.isGone);
    this.painting = painting;
    this.mask.setPainting(painting);
    this.outpaint.show(painting.outpaint);
    this.viewport.surface.classList.toggle("vacant", !picture);
    if (isOther) this.showPicture(picture);
    const bounds = picture ? this.outpaint.boundsOf(picture) : [0, 0, 1, 1];
    if (isOther || String(bounds) !== String(this.viewport.bounds)) {
      this.viewport.bounds = bounds;
      this.viewport.fit();
    }
    const files = this.hasStrokes ? painting.strokes.filter((stroke) => stroke.tool === "file") : [];
    if (files.length && !picture) this.say(`The mask is ${files.at(-1).name}.`);
    this.setTool(this.tool);
    this.draw();
  }

  showPicture(picture) {
    this.isGone = false;
    const onerror = () => (this.isGone = true); // the server's answer says so
    const attributes = { class: "chequered", alt: picture?.name, onload: () => this.draw(), onerror };
    this.image = picture && new InputImage(picture.digest, this.settings.screenSide, attributes);
    this.photo.replaceChildren(this.image?.element ?? "");
    if (picture) this.setSize(Math.max(picture.width, picture.height) / 16);
  }

  draw() {
    const answer = this.mask.current;
    this.element.dataset.settled = Boolean(answer);
    const isPink = this.painting.picture && (this.hasMask || this.painting.outpaint.some(Boolean));
    this.element.classList.toggle("stale", Boolean(isPink && (!answer || answer.error)));
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.drawNow();
    });
  }

  drawNow() {
    const { viewport, image } = this;
    const { picture } = this.painting;
    const answer = this.mask.current;
    this.mask.draw(this.live, this.outpaint.amounts);
    this.fault.textContent = answer?.error ?? "";
    this.note.textContent = this.mask.answers.at(-1)?.note ?? "";
    this.element.classList.toggle("unused", Boolean(this.mask.answers.at(-1)?.isUnused));
    this.region.hidden = !answer?.region;
    if (!picture) return;
    viewport.place(image.element, [0, 0, picture.width, picture.height]);
    image.sharpen();
    viewport.place(this.outpaint.frame, this.outpaint.boundsOf(picture));
    this.cursor.style.width = this.cursor.style.height = `${this.size * viewport.scale}px`;
    if (!answer?.region) return;
    viewport.place(this.region, answer.region);
    this.regionText.textContent = `The model sees this, at ${answer.size.join("x")}`;
  }
}
