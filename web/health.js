// Follows /health, for the header and for whoever else asks.
import { getHealth } from "./api.js";
import { $, make, sleep, update } from "./dom.js";

const LABELS = {
  no_model: "No model",
  loading: "Loading…",
  draining: "Shutting down",
  stalled: "Stalled",
  changed: "Model changed",
  offline: "No connection",
};

const listeners = [];
let wake = () => {};

/** The latest answer, or else an offline one. */
export let health = { state: "connecting", load: null, warnings: [] };

export const onHealth = (listener) => listeners.push(listener);

/** Asks again at once. Call it after a request that changes the server's state. */
export const refreshHealth = () => wake();

/** Why no reply can be had now, as children for a paragraph. */
export function obstacle() {
  if (health.state === "no_model")
    return ["No model is loaded. ", make("a", { href: "#models" }, "Pick one"), "."];
  if (health.state === "loading") return ["A model is loading."];
  if (health.state === "changed")
    return ["The model's files have changed. ", make("a", { href: "#models" }, "Load it again"), "."];
  if (health.state === "offline")
    return ["The server does not answer. Start it with ", make("code", "sluice web"), "."];
  return health.state === "draining" ? ["The server is shutting down."] : null;
}

/** Words for a request's failure. The server's own, when it has no model, are for programmers. */
export async function explain(error) {
  if (error.status === 503) await ask();
  return error.status === 503 && obstacle() ? make("p", obstacle()).textContent : error.message;
}

async function ask() {
  health = await getHealth().catch(() => ({ state: "offline", load: null, warnings: [] }));
}

export async function followHealth() {
  document.addEventListener("visibilitychange", refreshHealth);
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    await ask();
    $("status").dataset.state = health.state === "ready" && health.running ? "busy" : health.state;
    update($("status"), make("span", LABELS[health.state] ?? health.model));
    for (const listener of listeners) listener();
    const visiblePause = health.load ? 250 : 1500;
    await Promise.race([woken, sleep(document.hidden ? 30_000 : visiblePause)]);
  }
}
