// Keeps a form's values by their names. docs/formats.md describes what is stored.

import { valueOf } from "./gradio-tree.js";
import { store, stored } from "./storage.js";

const VERSION = 1;
const forms = new Map(); // by place, once it is loaded

// A list takes what was typed into it only as it loses the focus.
window.addEventListener("beforeunload", () => document.querySelector("[role=combobox]:focus")?.blur());

// `ids` has each name's widget.
export function load(place, ids, ...values) {
  const names = Object.keys(ids);
  const form = stored(place);
  const kept = form?.version === VERSION ? (form.values ?? {}) : {};
  store(place, form ?? {}, ["sessionStorage"]); // from now on this browser tab has its own
  const shown = names.map((name, index) => (Object.hasOwn(kept, name) ? kept[name] : values[index]));
  forms.set(place, Object.fromEntries(names.map((name, index) => [name, shown[index]])));
  // Once Gradio has lost the server it reports no more changes, and later it reloads the page.
  const saveAll = () => names.forEach(async (name) => save(place, name, await valueOf(ids[name])));
  setTimeout(() => {
    window.addEventListener("pagehide", saveAll);
    document.addEventListener("visibilitychange", saveAll);
  }); // once the widgets have the values that are returned here
  return shown.map((value, index) => (value === values[index] ? { __type__: "update" } : value));
}

export function save(place, name, value) {
  const values = forms.get(place);
  // An untouched form is not stored, so that it follows the server's defaults.
  if (!values || (values[name] ?? "") === (value ?? "")) return;
  values[name] = value;
  store(place, { version: VERSION, values });
}
