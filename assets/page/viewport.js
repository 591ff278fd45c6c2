// Zoom and pan over a picture, with the wheel, a drag or two fingers. The world is the picture's pixels.

import { inputAddress, make, toolButton } from "./dom.js";

const MOST_SCALE = 64;

export class Viewport {
  // `toolFor` may answer a press with { move, end, cancel }. Without an answer, the press pans.
  constructor({ margin, onchange, toolFor = () => null }) {
    Object.assign(this, { margin, onchange, toolFor });
    Object.assign(this, { scale: 1, x: 0, y: 0, bounds: [0, 0, 1, 1], isFitted: true });
    this.surface = make("div", { class: "surface" });
    this.pointers = new Map();
    this.zoomButton = toolButton("Real pixels", () => this.realPixels(), { key: "1" });
    this.zoomButton.classList.add("zoom");
    const { surface } = this;
    surface.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    surface.addEventListener("pointerdown", (event) => this.#down(event));
    surface.addEventListener("pointermove", (event) => this.#move(event));
    surface.addEventListener("pointerup", (event) => this.#up(event, "end"));
    surface.addEventListener("pointercancel", (event) => this.#up(event, "cancel"));
    new ResizeObserver(() => (this.isFitted ? this.fit() : this.#changed())).observe(surface);
  }

  buttons() {
    const fullscreen = () => toggleFullscreen(this.surface);
    return [
      toolButton("Fit", () => this.fit(), { key: "0" }),
      this.zoomButton,
      toolButton("Fullscreen", fullscreen, { image: "fullscreen", key: "F" }),
    ];
  }

  keys() {
    return {
      0: () => this.fit(),
      1: () => this.realPixels(),
      "+": () => this.zoomTo(this.scale * 1.5),
      "=": () => this.zoomTo(this.scale * 1.5),
      "-": () => this.zoomTo(this.scale / 1.5),
      f: () => toggleFullscreen(this.surface),
    };
  }

  // Screen pixels for each of the picture's.
  get density() {
    return this.scale * devicePixelRatio;
  }

  fit() {
    const [left, top, right, bottom] = this.bounds;
    this.scale = this.#fittingScale();
    this.x = (this.surface.clientWidth - (left + right) * this.scale) / 2;
    this.y = (this.surface.clientHeight - (top + bottom) * this.scale) / 2;
    this.isFitted = true;
    this.#changed();
  }

  realPixels() {
    this.zoomTo(1 / devicePixelRatio);
    this.x = Math.round(this.x * devicePixelRatio) / devicePixelRatio;
    this.y = Math.round(this.y * devicePixelRatio) / devicePixelRatio;
    this.#changed();
  }

  zoomTo(scale, [x, y] = [this.surface.clientWidth / 2, this.surface.clientHeight / 2]) {
    if (this.isFitted) this.fit(); // the observer hears of a new size only with the next frame
    const least = Math.min(this.#fittingScale() / 4, 1 / devicePixelRatio);
    scale = Math.min(Math.max(scale, least), MOST_SCALE);
    const factor = scale / this.scale;
    this.scale = scale;
    this.#panBy((x - this.x) * (1 - factor), (y - this.y) * (1 - factor));
  }

  onSurface({ clientX, clientY }) {
    const { left, top } = this.surface.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  inWorld(event) {
    const [x, y] = this.onSurface(event);
    return [(x - this.x) / this.scale, (y - this.y) / this.scale];
  }

  place(element, [left, top, right, bottom]) {
    Object.assign(element.style, {
      left: `${this.x + left * this.scale}px`,
      top: `${this.y + top * this.scale}px`,
      width: `${(right - left) * this.scale}px`,
      height: `${(bottom - top) * this.scale}px`,
    });
  }

  cancelTool() {
    this.tool?.cancel();
    this.tool = null;
  }

  #fittingScale() {
    const [left, top, right, bottom] = this.bounds;
    const room = (length) => Math.max(1, length - 2 * this.margin);
    const { clientWidth, clientHeight } = this.surface;
    return Math.min(room(clientWidth) / (right - left), room(clientHeight) / (bottom - top));
  }

  #panBy(dx, dy) {
    // Some of the picture always stays in sight.
    const [left, top, right, bottom] = this.bounds.map((side) => side * this.scale);
    const kept = (at, low, high, room) => Math.min(Math.max(at, 32 - high), room - 32 - low);
    this.x = kept(this.x + dx, left, right, this.surface.clientWidth);
    this.y = kept(this.y + dy, top, bottom, this.surface.clientHeight);
    this.isFitted = false;
    this.#changed();
  }

  #changed() {
    this.zoomButton.textContent = `${Math.round(this.density * 100)}%`;
    this.surface.classList.toggle("enlarged", this.density >= 3);
    this.surface.classList.toggle("fitted", this.isFitted);
    this.onchange();
  }

  #wheel(event) {
    if (this.surface.classList.contains("vacant")) return;
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    const speed = event.ctrlKey ? 0.01 : 0.002; // a touchpad's pinch comes with Ctrl
    this.zoomTo(this.scale * Math.exp(-pixels * speed), this.onSurface(event));
  }

  #down(event) {
    if (event.button > 1 || event.target.closest("button, input, a")) return;
    event.preventDefault();
    document.activeElement?.blur(); // so that keys reach the picture, and not the prompt
    this.surface.setPointerCapture(event.pointerId);
    this.pointers.set(event.pointerId, this.onSurface(event));
    if (this.pointers.size > 1) this.cancelTool(); // the first finger of a pinch paints nothing
    else if (event.button === 0) this.tool = this.toolFor(event);
  }

  #move(event) {
    if (!this.pointers.has(event.pointerId)) return;
    const before = spread(this.pointers);
    this.pointers.set(event.pointerId, this.onSurface(event));
    if (this.tool) return this.tool.move(event);
    const now = spread(this.pointers);
    if (before.distance) this.zoomTo((this.scale * now.distance) / before.distance, before.centre);
    this.#panBy(now.centre[0] - before.centre[0], now.centre[1] - before.centre[1]);
  }

  #up(event, ending) {
    if (!this.pointers.delete(event.pointerId)) return;
    const { tool } = this;
    this.tool = null;
    tool?.[ending](event);
  }
}

function spread(pointers) {
  const [a, b = a] = pointers.values();
  const centre = [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2];
  return { centre, distance: Math.hypot(a[0] - b[0], a[1] - b[1]) };
}

// The style does it, since a phone or a frame may refuse the real thing.
function toggleFullscreen(element) {
  const isOn = element.closest(".workspace").classList.toggle("fullscreen");
  if (isOn && document.fullscreenEnabled) document.documentElement.requestFullscreen().catch(() => {});
  else if (document.fullscreenElement) document.exitFullscreen();
}

export function leaveFullscreen() {
  const workspace = document.querySelector(".workspace.fullscreen");
  if (workspace) toggleFullscreen(workspace);
}

document.addEventListener("fullscreenchange", () => document.fullscreenElement || leaveFullscreen());
document.addEventListener("keydown", (event) => event.key === "Escape" && leaveFullscreen());

// A stored input. Its real pixels are fetched only when the zoom needs more than the screen copy has.
export class InputImage {
  constructor(digest, screenSide, attributes) {
    Object.assign(this, { digest, screenSide });
    const src = inputAddress("input-screen", digest);
    this.element = make("img", { draggable: "false", src, ...attributes });
  }

  sharpen() {
    const { element, screenSide } = this;
    const isReduced = Math.max(element.naturalWidth, element.naturalHeight) === screenSide;
    const needed = Math.max(element.clientWidth, element.clientHeight) * devicePixelRatio;
    if (this.full || !isReduced || needed <= screenSide) return;
    this.full = make("img", { src: inputAddress("input-full", this.digest) });
    this.full.addEventListener("load", () => (element.src = this.full.src));
  }
}
