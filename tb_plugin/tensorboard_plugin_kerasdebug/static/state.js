// What the user has chosen, its place in the URL, and when the page is drawn again.

import * as host from "./host.js";
import {METRICS} from "./metrics.js";

const LINK_DELAY_MS = 150;
const LINKED = ["run", "step", "layer", "phase", "metric", "intermediateIndex"];

// What is null follows the answer. What the user has chosen stays, whatever new data comes.
export const state = {
  run: null,
  step: null,
  layer: null,
  phase: null,
  metric: null,
  intermediateIndex: null,
  shown: null,
  steps: null,
  channel: null,
  sort: null,
  filter: "",
  faultsOnly: false,
  depth: Infinity,
  toggled: new Set(),
  dark: false,
  timelines: null,
  summaries: null,
  failure: "",
  downloaded: false,
};

let onChange = null;
let linkTimer = 0;

export function watchState(listener) {
  onChange = listener;
}

/** Asks for the page to be drawn again. */
export const schedule = () => onChange?.();

export function update(changes) {
  Object.assign(state, changes);
  if (LINKED.some((key) => key in changes)) {
    // Browsers limit how often a URL may change, and a held arrow key would pass that limit.
    clearTimeout(linkTimer);
    linkTimer = setTimeout(saveLink, LINK_DELAY_MS);
  }
  schedule();
}

export function followLink() {
  const link = host.readLink(LINKED);
  Object.assign(state, link, {
    step: /^\d{1,15}$/.test(link.step) ? Number(link.step) : null,
    phase: ["forward", "backward"].includes(link.phase) ? link.phase : null,
    metric: Object.hasOwn(METRICS, link.metric) ? link.metric : null,
  });
  schedule();
}

function saveLink() {
  if (host.isVisible()) host.writeLink(Object.fromEntries(LINKED.map((key) => [key, state[key]])));
}
