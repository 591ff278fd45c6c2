// Asks the server what has changed in the panel, the queue and the results. shardstudio_ui/widgets/live.py answers.

import { make } from "./dom.js";
import { sessionHash, setProps } from "./gradio-tree.js";

const BUSY_MS = 400;
const IDLE_MS = 1000;
const PATIENCE_MS = 30_000;
const LOST_AFTER = 2; // failures in a row

const versions = {}; // by widget, of what it shows
const lost = make("p", { id: "connection-lost", role: "alert" }, "No connection. Your work is kept, except in the Hardware tab.");
let timer = null;
let isAsking = false;
let isOutdated = false;
let failures = 0;

export function start() {
  document.addEventListener("visibilitychange", refresh);
  refresh();
}

export function refresh() {
  if (isAsking) isOutdated = true;
  else if (!document.hidden) poll();
}

async function poll() {
  clearTimeout(timer);
  isAsking = true;
  isOutdated = false;
  let isBusy = false;
  try {
    const answer = await ask();
    // Gradio forgets a page's state at a restart, and may when the connection breaks.
    if (failures >= LOST_AFTER || answer.app !== window.gradio_config.app_id) return location.reload();
    failures = 0;
    await Promise.all(answer.parts.map(show));
    isBusy = answer.isBusy;
  } catch (error) {
    if (error.name !== "TimeoutError") failures += 1;
    if (failures >= LOST_AFTER && !lost.isConnected) document.querySelector(".gradio-container .contain").append(lost);
  }
  isAsking = false;
  timer = setTimeout(refresh, isOutdated ? 0 : isBusy ? BUSY_MS : IDLE_MS);
}

async function ask() {
  const shows_history = Boolean(document.querySelector("#history-filters")?.checkVisibility());
  const response = await fetch(`studio/live?session_hash=${sessionHash()}`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ shows_history, versions }),
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

function show({ id, prop, value, name, version }) {
  if (document.getElementById(name.split(".")[0])?.querySelector(".held")) return; // a click may be coming
  versions[name] = version;
  return setProps(id, prop === "value" ? { value } : { props: { [prop]: value } }); // Gradio keeps our own apart
}
