// On Enter, Gradio's lists pick the first choice that contains the text, so 3090 would become 2x3090.

let hasTyped = false; // and has not since moved through the list

export function listen() {
  document.addEventListener("input", ({ target }) => (hasTyped = target.role === "combobox"), { capture: true });
  document.addEventListener("focusin", () => (hasTyped = false));
  document.addEventListener("keydown", pressed, { capture: true });
}

function pressed(event) {
  const { target, key } = event;
  if (target.role !== "combobox" || event.isComposing) return;
  if (key === "ArrowUp" || key === "ArrowDown") hasTyped = false;
  // Gradio answers a key late, and would open the list again that Tab has just left.
  if (key === "Tab") event.stopPropagation();
  if (key !== "Enter" || !hasTyped || event.ctrlKey || event.metaKey) return;
  const options = [...target.closest(".block").querySelectorAll("[role=option]")];
  const exact = options.find((option) => option.ariaLabel === target.value.trim());
  if (!exact && !target.closest(".takes-typed")) return; // the text is a search
  event.stopPropagation();
  if (exact) exact.dispatchEvent(new MouseEvent("mousedown", { bubbles: true, cancelable: true }));
  else target.blur(); // which takes the text as it is
}
