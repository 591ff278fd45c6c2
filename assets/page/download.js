// The dialog that downloads a picture, or its whole job, in a chosen format and under chosen names.

import { make } from "./dom.js";
import { call } from "./server.js";
import { store, stored } from "./storage.js";

const KEPT = "shardstudio.download";
const FORMATS = { png: "PNG", jpeg: "JPEG", webp: "WebP", same: "As the input picture" };
const FIELDS = "{stem} is the input's name. Also {number}, {seed}, {prompt}, {model}, {task}, {date} and {time}.";

// `picture` is its name in History.
export function openDownload(picture) {
  if (!document.querySelector("#download")) new DownloadDialog(picture);
}

class DownloadDialog {
  calls = new AbortController();

  constructor(picture) {
    this.picture = picture;
    const kept = { format: "png", quality: 90, name: "", ...stored(KEPT) };
    const options = Object.entries(FORMATS).map(([value, title]) => make("option", { value }, title));
    this.format = make("select", { onchange: () => this.showQuality() }, ...options);
    this.format.value = kept.format in FORMATS ? kept.format : "png";
    this.quality = make("input", { type: "number", min: 1, max: 100, required: true, value: kept.quality });
    this.name = make("input", { type: "text", value: kept.name, placeholder: "As in History", spellcheck: "false" });
    // It is never kept, so that a location goes out only when it is asked for.
    this.location = make("input", { type: "checkbox" });
    this.status = make("div", { class: "outcome", role: "status" });
    this.buttons = [make("button", { class: "primary" }, "This picture"), make("button", {}, "Its whole job, as a zip")];
    for (const button of this.buttons) button.type = "submit";
    const form = make(
      "form",
      { onsubmit: (event) => this.submit(event) },
      make("h2", { id: "download-title" }, "Download"),
      make("div", { class: "pair" }, label("Format", this.format), label("Quality", this.quality)),
      label("Name", this.name),
      make("p", { class: "hint" }, FIELDS),
      make("label", { class: "switch" }, this.location, "Keep the photo's location and camera serial number"),
      this.status,
      make("div", { class: "buttons" }, ...this.buttons, make("button", { onclick: () => this.dialog.close() }, "Close")),
    );
    const closed = () => {
      this.calls.abort();
      this.dialog.remove();
    };
    // The page's keys would act on the picture behind it.
    const onkeydown = (event) => event.stopPropagation();
    this.dialog = make("dialog", { id: "download", "aria-labelledby": "download-title", onclose: closed, onkeydown }, form);
    document.querySelector("#body").append(this.dialog);
    this.showQuality();
    this.dialog.showModal();
  }

  showQuality() {
    this.quality.disabled = this.format.value === "png";
  }

  async submit(event) {
    event.preventDefault();
    const choices = { format: this.format.value, quality: this.quality.valueAsNumber || 90, name: this.name.value.trim() };
    const output = { ...choices, name: choices.name || null, keep_location: this.location.checked };
    if (this.quality.disabled) output.quality = null;
    const body = { picture: this.picture, whole_job: event.submitter === this.buttons[1], output };
    this.show("hint", "Preparing");
    for (const button of this.buttons) button.disabled = true;
    try {
      const onprogress = (text) => this.show("hint", text);
      const { source, name, notices } = await call("download", body, { signal: this.calls.signal, onprogress });
      store(KEPT, choices);
      make("a", { href: source, download: name }).click();
      if (notices.length) this.show("notice", `${name} is on its way.`, ...notices);
      else this.dialog.close();
    } catch (error) {
      this.show("status failed", error.message);
    }
    for (const button of this.buttons) button.disabled = false;
  }

  show(kind, ...texts) {
    this.status.replaceChildren(...texts.map((text) => make("p", { class: kind }, text)));
  }
}

function label(text, field) {
  field.ariaLabel = text;
  return make("label", {}, text, field);
}
