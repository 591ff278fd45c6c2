// The pictures that had a mask when another took their place, so that Undo can bring them back, also after a reload.

import { store, stored } from "./storage.js";

const KEY = "shardstudio.earlier-paintings";
const MOST = 3; // they share the browser's storage with the forms

export class EarlierPaintings {
  #paintings = stored(KEY) ?? [];

  get isEmpty() {
    return !this.#paintings.length;
  }

  push(painting) {
    this.#keep([...this.#paintings, painting].slice(-MOST));
  }

  pop() {
    const last = this.#paintings.at(-1);
    this.#keep(this.#paintings.slice(0, -1));
    return last;
  }

  #keep(paintings) {
    this.#paintings = paintings;
    store(KEY, paintings, ["sessionStorage"]);
  }
}
