// A click selects the object under it. Another click on the same spot tries its next outline.

import { holdGenerate } from "./pending.js";
import { call } from "./server.js";

const SAME_SPOT = 8; // screen pixels

export class ObjectTool {
  request = new AbortController();
  turn = Promise.resolve(); // clicks are answered one by one, in their order

  constructor(canvas) {
    this.canvas = canvas;
  }

  toolFor(press, erase) {
    const { viewport } = this.canvas;
    const point = viewport.inWorld(press);
    const end = (event) => {
      const moved = Math.hypot(event.clientX - press.clientX, event.clientY - press.clientY);
      if (moved < SAME_SPOT) this.#click(point, erase);
    };
    return { move() {}, cancel() {}, end };
  }

  cancel() {
    this.request.abort();
    this.request = new AbortController();
    this.last = null;
  }

  #click(point, erase) {
    const { picture } = this.canvas.painting;
    if (!(point[0] >= 0 && point[0] < picture.width && point[1] >= 0 && point[1] < picture.height)) return;
    const { signal } = this.request;
    this.turn = this.turn.then(() => !signal.aborted && this.#answer(point, erase, signal));
    holdGenerate(this.canvas.element, this.turn);
  }

  #answer(point, erase, signal) {
    const { canvas, last } = this;
    const { picture, strokes } = canvas.painting;
    const away = last && Math.hypot(point[0] - last.point[0], point[1] - last.point[1]);
    const isAgain = last && strokes.at(-1) === last.stroke && last.erase === erase;
    if (!isAgain || away * canvas.viewport.scale >= SAME_SPOT) return this.#ask(picture, point, erase, signal);
    this.#apply({ ...last, index: (last.index + 1) % last.outlines.length }, strokes.slice(0, -1));
    return true;
  }

  async #ask(picture, point, erase, signal) {
    const { canvas } = this;
    const onprogress = (text) => canvas.say(`${text.replace("Downloading", "Downloading Segment Anything")}…`);
    canvas.say("Finding the object…");
    canvas.element.classList.add("busy");
    try {
      const outlines = await call("select", { picture, point }, { signal, onprogress });
      if (!outlines.length) throw new Error("No object was found there. Click elsewhere, or use the lasso.");
      this.#apply({ point, erase, outlines, index: 0 }, canvas.painting.strokes);
      return true;
    } catch (error) {
      if (!signal.aborted) canvas.say(error.message, true);
      return false;
    } finally {
      canvas.element.classList.remove("busy");
    }
  }

  #apply(selection, strokes) {
    const { outlines, index, erase } = selection;
    const stroke = { tool: "shape", rings: outlines[index], erase };
    this.last = { ...selection, stroke };
    if (!this.canvas.paint([...strokes, stroke]) || outlines.length < 2) return;
    this.canvas.say(`Outline ${index + 1} of ${outlines.length}. Click the same spot for the next.`);
  }
}
