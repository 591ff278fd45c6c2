// What belongs to the whole page: keys, drops and pastes, folds, and the height of the workspace.

import { isShown, isTyping } from "./dom.js";
import { openDownload } from "./download.js";
import { fillingStarts, forgetClick, guardGenerate } from "./pending.js";
import { store, stored } from "./storage.js";
import * as typedChoices from "./typed-choices.js";

const VIEW = "shardstudio.view";
const GENERATE_KEYS = ["Control", "Meta", "Enter", " "]; // which may press the button, and so are not typing
const workspace = () => [...document.querySelectorAll(".workspace")].find(isShown);

export function mount() {
  document.addEventListener("click", guardGenerate, { capture: true });
  document.addEventListener("input", forgetClick, { capture: true });
  document.addEventListener("keydown", ({ key }) => GENERATE_KEYS.includes(key) || forgetClick(), { capture: true });
  document.addEventListener("click", clicked);
  document.addEventListener("keydown", generateOnEnter, { capture: true });
  typedChoices.listen();
  document.addEventListener("change", fileChosen, { capture: true });
  document.addEventListener("dragstart", keepSmallCopies);
  document.addEventListener("paste", pasted);
  window.addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
  window.addEventListener("drop", dropped);
  new ResizeObserver(measure).observe(document.querySelector(".gradio-container .contain"));
  whenLaidOut(restoreView);
}

function whenLaidOut(then) {
  if (document.querySelector("#fold-side") && tabButtons().length) then();
  else requestAnimationFrame(() => whenLaidOut(then));
}

function tabButtons() {
  return [...document.querySelectorAll("#main button[role=tab]")];
}

function restoreView() {
  const view = stored(VIEW) ?? {};
  if (view.folded) toggleSide();
  tabButtons().find((button) => button.dataset.tabId === view.tab)?.click();
  window.addEventListener("pagehide", () => {
    const tab = tabButtons().find((button) => button.ariaSelected === "true")?.dataset.tabId;
    store(VIEW, { tab, folded: document.querySelector("#fold-side").ariaExpanded === "false" });
  });
}

function toggle(button) {
  button.ariaExpanded = String(button.ariaExpanded !== "true");
}

function toggleSide() {
  toggle(document.querySelector("#fold-side"));
}

function clicked({ target }) {
  const fold = target.closest(".fold-title, #fold-side");
  if (fold) toggle(fold);
  if (target.closest("#history-actions button")) fillingStarts();
  const picture = target.closest("[data-download]")?.dataset.download;
  if (picture) openDownload(picture);
  target.closest(".dismiss")?.parentElement.setAttribute("hidden", "");
}

function generateOnEnter(event) {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || event.isComposing) return;
  const button = workspace()?.querySelector(".generate");
  if (!button || event.target.closest("dialog")) return;
  event.preventDefault();
  event.stopPropagation();
  if (event.repeat) return;
  // Some fields take what was typed into them only as they lose the focus.
  if (event.target.matches("input")) event.target.blur();
  setTimeout(() => button.click());
}

// Our own widgets hold Generate themselves, and the rest are Gradio's upload buttons.
function fileChosen({ target }) {
  if (target.files?.length && !target.closest(".widget")) fillingStarts();
}

// Dropped on a box, a thumbnail would pass for the picture itself.
function keepSmallCopies(event) {
  if (event.target.closest?.(".workspace, #queue, #history") && event.target.tagName === "IMG") event.preventDefault();
}

// It goes to the box under the pointer or with the focus, or else to the tab's first.
function pasted(event) {
  const { files, types } = event.clipboardData;
  if (!files.length || (isTyping(event) && types.includes("text/plain"))) return;
  const tab = workspace();
  const boxes = [...(tab?.querySelectorAll(".picture-box") ?? [])].filter(isShown);
  const pointed = boxes.find((box) => box.matches(":hover, :focus-within"));
  const target = pointed ?? boxes[0] ?? tab?.querySelector(".stage:has(.canvas)");
  if (!target) return;
  event.preventDefault();
  target.dispatchEvent(new CustomEvent("files", { detail: [...files] }));
}

function hasFiles(event) {
  return event.dataTransfer?.types.includes("Files");
}

// A file dropped where no picture is taken goes to "Restore from a picture".
function dropped(event) {
  if (!hasFiles(event) || event.defaultPrevented) return;
  event.preventDefault();
  const box = event.target.closest(".stage.takes-drops")?.closest(".workspace").querySelector(".picture-box");
  if (box) return box.dispatchEvent(new CustomEvent("files", { detail: [...event.dataTransfer.files] }));
  const input = document.querySelector("#top input[type=file]");
  input.files = event.dataTransfer.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
}

// Notices above the tabs come and go, and the workspace takes the rest of the window.
function measure() {
  const top = document.querySelector("#body")?.getBoundingClientRect().top + window.scrollY;
  document.documentElement.style.setProperty("--above", `${Math.round(top)}px`);
}
