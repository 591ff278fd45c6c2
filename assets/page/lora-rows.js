// A row for each LoRA. The value is a list of { source, weight }.

import { follow, make, toolButton } from "./dom.js";
import { setProps, valueOf } from "./gradio-tree.js";

// Enter or a click adds the list's value. Leaving it in the middle of a search does not.
// Gradio's own events do not tell these apart, and end when it loses the server.
function listen(selector, id, add) {
  let isPicked = false;
  const on = (type, handle) => document.addEventListener(type, (event) => event.target.closest?.(selector) && handle(event), { capture: true });
  on("keydown", ({ key, ctrlKey, metaKey, isComposing }) => (isPicked = key === "Enter" && !(ctrlKey || metaKey || isComposing)));
  on("mousedown", ({ target }) => (isPicked = Boolean(target.closest("[role=option]"))));
  on("focusout", async () => {
    const isWanted = isPicked;
    isPicked = false;
    const source = (await valueOf(id))?.trim();
    if (isWanted && source) add(source);
    setProps(id, { value: null });
  });
}

// `list` and `listId` name the list that adds a row, in the page and in Gradio's tree.
export function mount(gradio, { low, high, list, listId }) {
  let loras = [];
  const store = () => (gradio.props.value = JSON.stringify(loras));
  follow(gradio, "value", (value) => {
    loras = value;
    gradio.element.replaceChildren(...loras.map(row));
  });
  listen(`#${list}`, listId, (source) => {
    if (loras.some((lora) => lora.source === source)) return;
    loras.push({ source, weight: 1 });
    gradio.element.append(row(loras.at(-1)));
    store();
  });

  function row(lora) {
    const range = { min: low, max: high, step: 0.05, value: lora.weight };
    const slider = make("input", { type: "range", ...range, "aria-label": `Slider of ${lora.source}` });
    const number = make("input", { type: "number", ...range, "aria-label": `Weight of ${lora.source}` });
    for (const [input, other] of [[slider, number], [number, slider]]) {
      input.addEventListener("input", () => {
        other.value = input.value;
        lora.weight = input.valueAsNumber; // an empty field is refused by name
        store();
      });
    }
    const remove = () => {
      loras.splice(loras.indexOf(lora), 1);
      element.remove();
      store();
    };
    const element = make(
      "div",
      { class: "lora-row" },
      make("span", { title: lora.source }, lora.source),
      toolButton(`Remove ${lora.source}`, remove, { image: "close" }),
      slider,
      number,
    );
    return element;
  }
}
