// What the user has chosen, its place in the URL, and when the page is drawn again.

import * as host from "./host.js";
import {METRICS} from "./metrics.js";

const LINK_DELAY_MS = 150;

const text = (given) => given;
const oneOf = (choices) => (given) => (choices.includes(given) ? given : null);
const wholeNumber = (given) => (/^\d{1,15}$/.test(given) ? Number(given) : null);
// Names in a list may hold commas themselves.
const escapeCommas = (name) => name.replace(/[%,]/g, encodeURIComponent);
const restoreCommas = (name) => name.replace(/%2[5C]/g, decodeURIComponent);

function stepRange(given) {
  const ends = given.split(",").map(Number);
  return ends.length === 2 && ends.every(Number.isFinite) && ends[0] < ends[1] ? ends : null;
}

// The fields of the URL: how each is read and written, and its value when it is `unset`.
const LINKED = {
  run: {read: text},
  step: {read: wholeNumber},
  layer: {read: text},
  phase: {read: oneOf(["forward", "backward"])},
  metric: {read: oneOf(Object.keys(METRICS))},
  intermediateIndex: {read: text},
  also: {
    unset: [],
    read: (given) => given.split(",").map(restoreCommas),
    write: (names) => names.map(escapeCommas).join(","),
  },
  steps: {read: stepRange, write: (ends) => ends.map((end) => Number(end.toFixed(2))).join(",")},
  channel: {read: (given) => (given === "all" ? given : wholeNumber(given))},
  sort: {read: text},
  filter: {unset: "", read: text},
  faultsOnly: {unset: false, read: (given) => given === "true"},
  depth: {unset: Infinity, read: wholeNumber},
};

/** What belongs to one run, as it is before the user has chosen anything. */
export function unsetView() {
  const keys = ["step", "layer", "phase", "steps", "channel", "filter", "faultsOnly", "depth"];
  return Object.fromEntries(keys.map((key) => [key, LINKED[key].unset ?? null]));
}

// What is null follows the answer. What the user has chosen stays, whatever new data comes.
export const state = {
  ...Object.fromEntries(Object.entries(LINKED).map(([key, {unset = null}]) => [key, unset])),
  toggled: new Set(),
  dark: false,
  timelines: null,
  summaries: null,
  failure: "",
  downloaded: false,
  downloadError: "",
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
  if (Object.keys(LINKED).some((key) => key in changes)) {
    // Browsers limit how often a URL may change, and a held arrow key would pass that limit.
    clearTimeout(linkTimer);
    linkTimer = setTimeout(saveLink, LINK_DELAY_MS);
  }
  schedule();
}

export function followLink() {
  for (const [key, given] of Object.entries(host.readLink(Object.keys(LINKED)))) {
    const {read, unset = null} = LINKED[key];
    state[key] = (given === null ? null : read(given)) ?? unset;
  }
  schedule();
}

function saveLink() {
  const fields = Object.entries(LINKED).map(([key, {write = String, unset = null}]) => {
    const isSet = String(state[key]) !== String(unset) || typeof state[key] !== typeof unset;
    return [key, isSet ? write(state[key]) : null];
  });
  if (host.isVisible()) host.writeLink(Object.fromEntries(fields));
}
