// Shows the mask. The server makes it as a job would, and later strokes are drawn over that at once.

import { make } from "./dom.js";
import { drawStroke, pathOf } from "./strokes.js";

const COLOUR = "rgb(255 45 125)";
const KEPT = 6; // earlier answers, so that Undo need not wait

// An answer suits every painting whose key starts with its own.
function keyOf({ picture, invert, outpaint, strokes }) {
  const parts = [[picture?.digest, invert, outpaint], ...strokes];
  return parts.map((part) => `${JSON.stringify(part)}\n`).join("");
}

export class MaskLayer {
  answers = [];
  settings = null; // of the fields that shape the mask, once one has changed
  element = make("canvas", { class: "mask" });

  constructor(viewport) {
    this.viewport = viewport;
  }

  setPainting(painting) {
    Object.assign(this, { painting, key: keyOf(painting) });
  }

  async add(answer) {
    const painting = JSON.parse(answer.value);
    const entry = { ...answer, key: keyOf(painting), count: painting.strokes.length, settings: JSON.stringify(answer.settings) };
    const turn = (this.turn = Symbol());
    if (answer.image) {
      entry.image = make("img", { src: answer.image });
      await entry.image.decode();
    }
    if (turn !== this.turn) return;
    // A second answer for one painting means other settings, which outdate all the rest.
    const isRenewed = this.answers.at(-1)?.key === entry.key;
    this.answers = [...(isRenewed ? [] : this.answers.slice(-KEPT)), entry];
  }

  // The answer for exactly what is painted and set, if it has come.
  get current() {
    return this.answers.findLast((answer) => answer.key === this.key && answer.settings === (this.settings ?? answer.settings));
  }

  // `live` is the stroke under the pointer. `outpaint` may be that of an edge being dragged.
  draw(live, outpaint) {
    const { element, viewport, painting } = this;
    const ratio = devicePixelRatio;
    element.width = viewport.surface.clientWidth * ratio;
    element.height = viewport.surface.clientHeight * ratio;
    if (!painting.picture) return;
    const context = element.getContext("2d");
    const { width, height } = painting.picture;
    context.setTransform(viewport.density, 0, 0, viewport.density, viewport.x * ratio, viewport.y * ratio);
    Object.assign(context, { fillStyle: COLOUR, strokeStyle: COLOUR });
    context.fillRect(-outpaint[0], -outpaint[1], width + outpaint[0] + outpaint[2], height + outpaint[1] + outpaint[3]);
    context.save();
    context.beginPath();
    context.rect(0, 0, width, height);
    context.clip();
    context.clearRect(0, 0, width, height);
    this.#drawMask(context, live);
    context.restore();
    if (live && live.tool !== "brush") {
      Object.assign(context, { strokeStyle: "white", lineWidth: 2 / viewport.scale });
      context.stroke(pathOf(live));
    }
  }

  #drawMask(context, live) {
    const { picture, strokes, invert } = this.painting;
    const suiting = this.answers.filter((answer) => !answer.error && !answer.isUnused && this.key.startsWith(answer.key));
    const base = suiting.reduce((best, answer) => (best?.count > answer.count ? best : answer), null);
    const blank = () => {
      context.globalCompositeOperation = invert ? "source-over" : "destination-out";
      context.fillRect(0, 0, picture.width, picture.height);
    };
    if (base?.image) {
      const [left, top, right, bottom] = base.extent;
      context.imageSmoothingEnabled = this.viewport.density < 3;
      context.drawImage(base.image, left, top, right - left, bottom - top);
    } else if (!base) {
      blank();
    }
    for (const stroke of [...strokes.slice(base?.count ?? 0), ...(live ? [live] : [])]) {
      if (stroke.tool === "clear") blank();
      else drawStroke(context, stroke, Boolean(stroke.erase) === invert);
    }
  }
}
