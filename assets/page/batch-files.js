// The files of a batch, each with a button that removes it. Those marked `aside` are listed, but no job gets them.

import { follow, make, toolButton } from "./dom.js";

const MOST_ROWS = 50;

// For a box that has just got a picture of its own. `use` names the box that the files stand in for.
export function setAside(box, use, value) {
  const files = JSON.parse(value);
  if (use !== box || files.every((file) => file.aside)) return { __type__: "update" };
  return JSON.stringify(files.map((file) => ({ ...file, aside: true })));
}

export function mount(gradio, { what }) {
  let files = [];
  const search = make("input", { type: "search", placeholder: "Find a file", "aria-label": `Find among the ${what}`, oninput: show });
  const list = make("ul");
  const rest = make("p", { class: "hint" });
  const asideText = make("span");
  const useAgain = () => set(files.map(({ digest, name }) => ({ digest, name })));
  const aside = make("p", { class: "hint" }, asideText, make("button", { onclick: useAgain }, `Use these ${what} again`));
  const box = make("div", { class: "batch-files" }, aside, search, list, rest);
  follow(gradio, "value", (value) => {
    files = value;
    show();
  });

  function set(value) {
    files = value;
    gradio.props.value = JSON.stringify(files);
    show();
  }

  function show() {
    if (!files.length) {
      search.value = "";
      return box.remove();
    }
    const found = files.filter(({ name }) => name.toLowerCase().includes(search.value.trim().toLowerCase()));
    const { scrollTop } = list;
    list.replaceChildren(...found.slice(0, MOST_ROWS).map(row));
    rest.textContent = found.length > MOST_ROWS ? `And ${found.length - MOST_ROWS} more. Type a name to find one.` : "";
    search.hidden = files.length <= 6 && !search.value;
    const unused = files.filter((file) => file.aside).length;
    aside.hidden = !unused;
    asideText.textContent = `${unused} set aside for a single picture. `;
    if (!box.isConnected) gradio.element.append(box);
    list.scrollTop = scrollTop;
  }

  function row(file) {
    // The second click of a double click would hit the next file.
    const remove = (event) => event.detail < 2 && set(files.filter((other) => other !== file));
    const name = make("span", { title: file.name }, file.name);
    return make("li", { class: file.aside ? "aside" : false }, name, toolButton(`Remove ${file.name}`, remove, { image: "close" }));
  }
}
