// Clicks in a list that the server draws. A row can move as the list redraws, and a click must not hit the next one.

const REACTION_MS = 700; // a button that came under the pointer later than this was not aimed at
const HOLD_MS = 3000;

const buttonOf = (element) => element?.closest?.("[data-action]");
// A star and its removal are one button.
const aimOf = (button) => (button?.dataset.subject ? `${button.dataset.action.replace(/^un/, "")} ${button.dataset.subject}` : "");

export function mount({ element, trigger }) {
  let point = null; // of the pointer, while it is over the list
  let aim = ""; // what it is over, as far as its user knows
  let pressed = null;
  let lastAction = null;
  let moved = -Infinity;
  let release = null;
  const changed = new WeakMap(); // by button; a finger has no place until it lands

  // live.js leaves a list alone while it has this class.
  function hold(isHeld) {
    clearTimeout(release);
    element.classList.toggle("held", isHeld);
    if (isHeld) release = setTimeout(() => hold(false), HOLD_MS);
  }

  element.addEventListener("pointermove", (event) => {
    if (String(point) === String([event.clientX, event.clientY])) return;
    point = [event.clientX, event.clientY];
    const now = aimOf(buttonOf(event.target));
    if (now !== aim) moved = -Infinity;
    aim = now;
    hold(Boolean(aim));
  });
  element.addEventListener("pointerleave", () => {
    point = null;
    hold(false);
  });
  element.addEventListener("pointerdown", (event) => (pressed = aimOf(buttonOf(event.target))));

  new MutationObserver((changes) => {
    for (const { target, attributeName, oldValue } of changes) {
      if (attributeName !== "data-subject" || oldValue === target.dataset.subject) continue;
      changed.set(target, performance.now());
      if (target === document.activeElement) target.blur(); // or Enter would act on another row
    }
    const now = point ? aimOf(buttonOf(document.elementFromPoint(...point))) : aim;
    if (now !== aim) moved = performance.now();
    aim = now;
  }).observe(element, { subtree: true, childList: true, attributeFilter: ["data-subject", "data-action"], attributeOldValue: true });

  function isMisaimed(event, button) {
    if (!event.detail || !aimOf(button)) return false; // a key, or a button that is for no row
    const isFresh = (time) => performance.now() - time < REACTION_MS;
    const hasChanged = isFresh(event.pointerType === "touch" ? changed.get(button) : moved);
    return hasChanged || pressed !== aimOf(button);
  }

  element.addEventListener("click", (event) => {
    const button = buttonOf(event.target);
    if (!button) return;
    hold(false);
    const { action, subject, question, reveals } = button.dataset;
    // A double click acts on a row once, and not on the Pause that took Resume's place. It may turn two pages.
    if (event.detail > 1 && (subject || action !== lastAction)) return;
    if (isMisaimed(event, button)) return button.animate({ translate: ["-3px", "3px", "0"] }, { duration: 120, iterations: 2 });
    lastAction = action;
    if (!question || confirm(question)) trigger("click", { action, subject });
    const reveal = () => document.getElementById(reveals)?.scrollIntoView({ block: "nearest" });
    if (reveals) setTimeout(reveal, 600); // once the server has filled it
  });
}
