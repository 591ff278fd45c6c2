// Work that will change a form, such as an upload. Generate waits for it, so it never runs on the old picture.

import { isShown, reveal } from "./dom.js";

const pending = new Map(); // by promise, the element whose forms it changes
const DOUBLE_CLICK_MS = 400;
let endFilling = null;
let lastClick = null;

// `work` resolves to whether it succeeded.
export function holdGenerate(element, work) {
  pending.set(work, element.closest(".workspace") ?? document.body);
  work.finally(() => pending.delete(work));
}

// A Gradio event that fills a form: a send, a restore, or an upload for a batch.
export function fillingStarts() {
  if (endFilling) return;
  // After an upload that is refused, Gradio shows a toast and runs no event.
  const failures = () => document.querySelectorAll(".toast-body.error").length;
  let seen = failures();
  const observer = new MutationObserver(() => {
    if (failures() > seen) fillingEnds(false);
    seen = failures();
  });
  observer.observe(document.body, { childList: true, subtree: true });
  document.body.classList.add("filling");
  const work = new Promise((resolve) => (endFilling = resolve));
  work.then(() => observer.disconnect());
  holdGenerate(document.body, work);
}

export function fillingEnds(succeeded, showsCanvas = false) {
  const stage = [...document.querySelectorAll(".stage")].find(isShown);
  if (showsCanvas && stage?.querySelector(".canvas")) stage.dispatchEvent(new Event("show-canvas"));
  const box = [...(stage?.closest(".workspace").querySelectorAll(".picture-box.filled") ?? [])].find(isShown);
  if (showsCanvas && stage) reveal(box ?? stage);
  document.body.classList.remove("filling");
  endFilling?.(succeeded);
  endFilling = null;
}

// Two jobs are wanted only if the clicks are apart, or something was typed between them.
export function guardGenerate(event) {
  const button = event.target.closest?.(".generate, .examples button, .surface > .empty > button:not(.open)");
  if (!button) return forgetClick();
  const isRepeat = lastClick?.button === button && event.timeStamp - lastClick.time < DOUBLE_CLICK_MS;
  lastClick = { button, time: event.timeStamp };
  if (event.detail > 1 || isRepeat || button.matches(".waiting")) event.stopPropagation();
  else waitBeforeGenerating(event);
}

export function forgetClick() {
  lastClick = null;
}

function waitBeforeGenerating(event) {
  const button = event.target.closest?.(".generate");
  const works = [...pending].filter(([, scope]) => button && scope.contains(button));
  if (!works.length) return;
  event.stopPropagation();
  button.classList.add("waiting");
  Promise.all(works.map(([work]) => work)).then((outcomes) => {
    button.classList.remove("waiting");
    forgetClick();
    // Gradio takes a new value up before the next task. A send may have opened another tab.
    if (outcomes.every(Boolean)) setTimeout(() => isShown(button) && button.click());
  });
}
