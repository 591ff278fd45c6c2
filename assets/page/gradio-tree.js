// Gradio's tree of widgets. This file alone uses the inside of Gradio's front end, whose version is pinned.

let tree = null;

// The timer of Gradio's loading screen never stops, and has the browser draw 60 frames a second.
// Its module takes this function as it loads, which is between here and `adopt`.
const { requestAnimationFrame } = window;
window.requestAnimationFrame = () => {};

// shardstudio_ui/server/gradio_patches.py calls it before Gradio builds the page.
export function adopt(AppTree) {
  window.requestAnimationFrame = requestAnimationFrame;
  const { prototype } = AppTree;
  const { get_state, update_state, prepare, find_attached_events } = prototype;
  const root = Object.getOwnPropertyDescriptor(prototype, "root");
  let nodes = null; // by id
  let events = null; // by the id of a widget that they listen to
  let start = null; // where Gradio's next search begins

  // Gradio searches from the root for every input and output of every event. It starts at the widget instead.
  function startAt(instance, id) {
    nodes ??= new Map(descendants(instance.root).map((node) => [node.id, node]));
    start = nodes.get(id);
  }
  Object.defineProperty(prototype, "root", {
    get() {
      const node = start ?? root.get.call(this);
      start = null;
      return node;
    },
    set(node) {
      nodes = null;
      root.set.call(this, node);
    },
  });
  Object.assign(prototype, {
    prepare() {
      tree = this;
      events = null;
      prepare.call(this);
    },
    // It would go through all of the page's events for every widget.
    find_attached_events(node, all) {
      events ??= byTarget(all);
      return find_attached_events.call(this, node, [...(events.get(node.id) ?? [])]);
    },
    get_state(id) {
      startAt(this, id);
      return get_state.call(this, id);
    },
    async update_state(id, props, ...rest) {
      // No widget shows Gradio's progress, yet each event would reset it on all of its inputs.
      if (String(Object.keys(props)) === "loading_status") return;
      startAt(this, id);
      return update_state.call(this, id, props, ...rest);
    },
  });
}

function descendants(node) {
  return [node, ...(node.children ?? []).flatMap(descendants)];
}

function byTarget(events) {
  const found = new Map();
  for (const event of events) {
    for (const [id] of event.targets) found.set(id, (found.get(id) ?? new Set()).add(event));
  }
  return found;
}

export function sessionHash() {
  return tree.client.session_hash;
}

// These two need no event, and so also work after Gradio has lost the server.
export async function valueOf(id) {
  return (await tree.get_state(id))?.value ?? null;
}

export function setProps(id, props) {
  return tree.update_state(id, props, false);
}
