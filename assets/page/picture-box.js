// A box for one input picture. Its value names the stored picture, or is null.

import { follow, icon, inputAddress, make, reveal, toolButton } from "./dom.js";
import { Receiver } from "./receiving.js";
import { leaveFullscreen } from "./viewport.js";

export function mount(gradio, { label, hint, role }) {
  const { element, props, trigger } = gradio;
  const message = make("p", { class: "message", role: "status" });
  const frame = make("div", { class: "frame" });
  const receiver = new Receiver(element, {
    label: `File for ${label}`,
    details: () => ({ role }),
    say(text, isFault) {
      say(text, isFault);
      if (isFault) leaveFullscreen();
      if (text) reveal(box);
    },
    onkept(picture) {
      set(picture);
      trigger("upload");
    },
  });
  const box = make("div", { class: "picture-box" }, make("span", { class: "label" }, label));
  box.append(frame, message, receiver.input);
  receiver.listenOn(box);
  element.append(box);
  follow(gradio, "value", show);

  function say(text, isFault = false) {
    message.textContent = text;
    message.classList.toggle("fault", isFault);
  }

  function set(picture) {
    props.value = JSON.stringify(picture);
    show(picture);
  }

  function remove() {
    set(null);
    trigger("clear");
  }

  function show(picture) {
    receiver.cancel();
    say("");
    box.classList.toggle("filled", Boolean(picture));
    const onclick = () => receiver.choose();
    if (!picture) {
      const attributes = { class: "empty", "aria-label": `Add: ${label}`, onclick };
      frame.replaceChildren(make("button", attributes, icon("picture"), hint));
      return;
    }
    const large = inputAddress("input-screen", picture.digest);
    const onerror = () => say(`'${picture.name}' is no longer stored. Add it again.`, true);
    const title = `${label}: ${picture.name}, ${picture.width}x${picture.height}`;
    frame.replaceChildren(
      make("button", { "data-large": large, title }, make("img", { alt: title, src: large, onerror })),
      make(
        "div",
        { class: "corner" },
        toolButton(`Replace: ${label}`, onclick, { image: "picture" }),
        toolButton(`Remove: ${label}`, remove, { image: "close" }),
      ),
    );
  }
}
