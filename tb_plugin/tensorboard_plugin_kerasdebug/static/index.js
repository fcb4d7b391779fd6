// The tab's entry: it holds the state, fetches, and hands data to the views.

import {Resource, address, request} from "./api.js";
import {h, show} from "./dom.js";
import {isWorse} from "./format.js";
import * as host from "./host.js";
import {matcher} from "./rows.js";
import {clamp, confine, floorIndex} from "./scales.js";
import {answerView, emptyView, problemsView} from "./views/answer.js";
import {controlsView, legendView} from "./views/controls.js";
import {downloadView, selectionView} from "./views/download.js";
import {HeatMap} from "./views/heatmap.js";
import {historyView, layerHeader} from "./views/layer.js";
import {runsView} from "./views/runs.js";
import {revealSelected, tableView} from "./views/table.js";
import {valuesView} from "./views/values.js";

const POLL_MS = 3000;
const LINK_DELAY_MS = 150;
const SHOWN_AT_FIRST = 3;
const LINKED = ["run", "step", "layer", "phase", "intermediateIndex"];

// What is null follows the answer. What the user has chosen stays, whatever new data comes.
const state = {
  run: null,
  step: null,
  layer: null,
  phase: null,
  intermediateIndex: null,
  shown: null,
  steps: null,
  channel: null,
  metric: "ratio",
  filter: "",
  faultsOnly: false,
  depth: Infinity,
  toggled: new Set(),
  dark: false,
  catalog: null,
  failure: "",
  downloaded: false,
};

const resources = Object.fromEntries(
  ["check", "history", "values", "selection"].map((route) => [route, new Resource(schedule)]),
);
const maps = new Map();
const parts = {};
let chosen = null;
let scheduled = false;
let linkTimer = 0;

export async function render() {
  const sheet = h("link", {rel: "stylesheet", href: "./static/style.css"});
  const styled = new Promise((resolve) => sheet.addEventListener("load", resolve));
  document.documentElement.lang = "en";
  document.head.append(sheet);
  followLink();
  const loaded = reload();
  await styled;
  document.body.append(layout());
  host.watchTheme((dark) => {
    document.documentElement.classList.toggle("dark", dark);
    update({dark});
  });
  host.watchLink(followLink);
  host.watchReload(reload);
  new ResizeObserver(schedule).observe(document.body);
  await loaded;
  setTimeout(poll, POLL_MS);
}

function layout() {
  const part = (id, tag = "div", attributes = {}) => (parts[id] = h(tag, {id, ...attributes}));
  const card = (id, ...children) => h("section", {id, class: "card"}, children);
  const timeline = card("timeline-card", part("controls"), part("maps"), part("legend"));
  const layer = card("layer-card", part("layer"), part("history"), part("values"));
  const download = card(
    "download-card",
    part("download"),
    part("selection", "div", {role: "status"}),
  );
  parts.body = h(
    "div",
    {id: "columns", hidden: true},
    h("div", {class: "column"}, timeline, download, part("table", "section", {class: "card"})),
    h("div", {class: "column"}, layer),
  );
  return (parts.main = h(
    "main",
    {},
    part("top", "header"),
    part("problems"),
    part("runs"),
    parts.body,
  ));
}

async function poll() {
  const started = performance.now();
  if (host.isVisible()) await reload();
  // Searching a huge log directory must not keep the server busy.
  setTimeout(poll, Math.max(POLL_MS, 10 * (performance.now() - started)));
}

async function reload() {
  try {
    const catalog = await request(address("timelines"));
    const same = JSON.stringify(catalog) === JSON.stringify(state.catalog);
    for (const resource of allResources()) resource.retry();
    update({catalog: same ? state.catalog : catalog, failure: ""});
  } catch (error) {
    update({failure: error.message});
  }
}

function allResources() {
  return [...Object.values(resources), ...[...maps.values()].map((map) => map.grid)];
}

function followLink() {
  const link = host.readLink(LINKED);
  const step = /^\d{1,15}$/.test(link.step) ? Number(link.step) : null;
  Object.assign(state, link, {
    step,
    phase: ["forward", "backward"].includes(link.phase) ? link.phase : null,
  });
  schedule();
}

function update(changes) {
  Object.assign(state, changes);
  if (LINKED.some((key) => key in changes)) {
    // Browsers limit how often a URL may change, and a held arrow key would pass that limit.
    clearTimeout(linkTimer);
    linkTimer = setTimeout(saveLink, LINK_DELAY_MS);
  }
  schedule();
}

function saveLink() {
  if (host.isVisible()) host.writeLink(Object.fromEntries(LINKED.map((key) => [key, state[key]])));
}

function schedule() {
  if (scheduled) return;
  scheduled = true;
  parts.main?.setAttribute("aria-busy", "true");
  requestAnimationFrame(() => {
    scheduled = false;
    if (parts.main?.clientWidth) draw();
  });
}

/** Chooses a cell, and pins whatever of it was still following the answer. */
function select(changes) {
  const cell = {run: chosen.timeline.name, step: chosen.step, layer: chosen.layer, ...changes};
  const channel = cell.layer === chosen.layer ? state.channel : null;
  const shown = new Set([...chosen.shown.map(({name}) => name), cell.run]);
  Object.assign(chosen, {step: cell.step, layer: cell.layer});
  update({phase: chosen.phase, ...cell, channel, shown, downloaded: false});
}

/** Chooses the worst of the checks that share a column. A null layer stands for the outputs. */
async function selectWorst(run, layer, first, last) {
  const cell = {run, layer: layer ?? (run === chosen.timeline.name ? chosen.layer : null)};
  if (first === last) return select({...cell, step: first});
  try {
    const history = await request(
      address("history", {run, layer, phase: layer === null ? "output" : chosen.phase}),
    );
    const values = history[layer === null ? "carried_error" : state.metric];
    const at = (i) => [history.verdict[i], values[i]];
    let worst = Math.max(floorIndex(history.steps, first), 0);
    for (let i = worst; history.steps[i] <= last; i++) if (isWorse(at(i), at(worst))) worst = i;
    select({...cell, step: history.steps[worst]});
  } catch (error) {
    update({failure: error.message});
  }
}

function moveStep(by) {
  const steps = resources.history.data?.steps;
  if (!steps) return;
  const step = steps[clamp(Math.max(floorIndex(steps, chosen.step), 0) + by, 0, steps.length - 1)];
  select({step});
  const [low, high] = state.steps ?? [-Infinity, Infinity];
  if (step < low || step >= high)
    update({steps: [step - (high - low) / 2, step + (high - low) / 2]});
}

async function download(format) {
  const query = {
    run: chosen.timeline.name,
    step: chosen.step,
    index: state.intermediateIndex ?? "0-9",
  };
  update({downloaded: true});
  // The notes under the button show the same answer; a bad selection must not become a file.
  const {error} = await request(address("selection", query)).catch((failure) => ({error: failure}));
  if (!error) h("a", {href: address("export", {...query, format}), download: true}).click();
}

/** The newest run of each target in each log directory, with faults first. */
function newest(timelines) {
  const current = timelines.filter((timeline) => !timeline.superseded);
  const latest = new Map(
    current.map((timeline) => [timeline.name.replace(/\.\d+$/, ""), timeline]),
  );
  return faultsFirst(latest.size ? latest.values() : timelines);
}

function faultsFirst(timelines) {
  const rank = ({answer}) => ["fault", "unchecked", "agrees"].indexOf(answer.status);
  return [...timelines].sort((a, b) => rank(a) - rank(b));
}

function choose(timelines) {
  const defaults = newest(timelines).slice(0, SHOWN_AT_FIRST);
  const timeline = timelines.find(({name}) => name === state.run) ?? defaults[0];
  const {answer} = timeline;
  const names = state.shown ?? new Set(defaults.map(({name}) => name));
  const shown = faultsFirst(timelines.filter((each) => each === timeline || names.has(each.name)));
  const culpritPhase = answer.faults.find(({name}) => name === answer.culprit)?.phase;
  const hasBackward = shown.some((each) => each.backward);
  const phase = hasBackward ? (state.phase ?? culpritPhase ?? "forward") : "forward";
  const source = {run: timeline.name, revision: timeline.revision};
  const asked = state.step ?? answer.step;
  const check = resources.check.follow("check", {...source, step: asked});
  const current = check?.query.run === timeline.name ? check : null;
  const step = current?.query.step === asked ? current.step : asked;
  const layer = state.layer ?? answer.culprit ?? nearestItsLimit(current, phase);
  return {timeline, shown, hasBackward, phase, source, check: current, step, asked, layer};
}

function nearestItsLimit(check, phase) {
  const ratio = (layer) => layer[phase]?.ratio || 0;
  return (
    check?.layers.reduce((a, b) => (ratio(b) > ratio(a) ? b : a), check.layers[0])?.name ?? null
  );
}

function draw() {
  const timelines = state.catalog?.timelines ?? [];
  const problems = [state.failure, ...(state.catalog?.problems ?? [])];
  parts.body.hidden = !timelines.length;
  if (timelines.length) {
    chosen = choose(timelines);
    if (state.run !== null && state.run !== chosen.timeline.name) {
      problems.push(`There is no run “${state.run}”, so this shows another.`);
    }
    drawAnswer(timelines);
    drawTimelines();
    drawCheck();
    problems.push(...allResources().map((resource) => resource.error));
  } else {
    const loading = !state.catalog;
    show(parts.top, [loading], () => emptyView(loading));
    show(parts.runs, [], () => null);
  }
  const messages = [...new Set(problems.filter(Boolean))];
  show(parts.problems, messages, () => problemsView(messages));
  const waiting = timelines.length
    ? allResources().some((resource) => resource.pending)
    : !state.catalog;
  parts.main.setAttribute("aria-busy", String(waiting || scheduled));
}

function drawAnswer(timelines) {
  const {timeline, shown} = chosen;
  const names = new Set(shown.map(({name}) => name));
  show(parts.top, [timeline.name, timeline.revision], () =>
    answerView(timeline, {onSelect: select}),
  );
  show(parts.runs, [timelines, timeline, ...shown], () =>
    runsView(faultsFirst(timelines), timeline, names, {
      onChoose: (run) =>
        update({run, step: null, layer: null, phase: null, channel: null, shown: names.add(run)}),
      onShow: (run, wanted) => {
        names[wanted ? "add" : "delete"](run);
        update({run: timeline.name, shown: names});
      },
    }),
  );
}

function drawTimelines() {
  const {timeline, shown, phase, hasBackward, step, layer} = chosen;
  const extent = [
    Math.min(...shown.map(({first}) => first)),
    Math.max(...shown.map(({end}) => end)),
  ];
  const least = Math.min(...shown.map(({first, end, checks}) => (4 * (end - first)) / checks));
  const steps = confine(state.steps ?? extent, extent, least);
  const nesting = Math.max(...shown.map((each) => each.nesting));
  parts.maps.style.setProperty("--longest-name", Math.max(...shown.map((t) => t.longest_name)));
  const activeMap = () => maps.get(chosen.timeline.name).view;

  show(parts.controls, [phase, hasBackward, nesting, state.metric], () =>
    controlsView(
      {...state, phase, hasBackward, nesting},
      {onChange: update, onZoom: (factor) => activeMap().zoom(factor), onReset: resetZoom},
    ),
  );
  show(parts.legend, [state.metric], () => legendView(state.metric));

  for (const name of maps.keys()) if (!shown.some((each) => each.name === name)) maps.delete(name);
  for (const {name} of shown) if (!maps.has(name)) maps.set(name, newMap(name));
  const elements = shown.map(({name}) => maps.get(name).view.element);
  show(parts.maps, elements, () => elements);
  for (const each of shown) {
    const {view, grid} = maps.get(each.name);
    const [low, high] = steps;
    const query = {run: each.name, revision: each.revision, phase, metric: state.metric, low, high};
    const {filter, faultsOnly, depth, toggled, dark} = state;
    view.update({
      timeline: each,
      grid: grid.follow("grid", {...query, columns: view.columns}),
      steps,
      extent,
      least,
      stacked: shown.length > 1,
      selected: each === timeline ? {step, layer} : null,
      ...{filter, faultsOnly, depth, toggled, dark},
    });
  }
}

function newMap(run) {
  const view = new HeatMap({
    onSelect: (layer, first, last) => selectWorst(run, layer, first, last),
    onLayer: (layer) => select({run, layer}),
    onMoveStep: (by) => (run === chosen.timeline.name ? moveStep(by) : select({run, layer: null})),
    onSteps: (steps) => update({steps}),
    onReset: resetZoom,
    onFold: (name) => {
      const toggled = new Set(state.toggled);
      if (!toggled.delete(name)) toggled.add(name);
      update({toggled});
    },
  });
  return {view, grid: new Resource(schedule)};
}

function resetZoom() {
  for (const {view} of maps.values()) view.showAllRows();
  update({steps: null});
}

function drawCheck() {
  const {timeline, source, check, step, asked, layer, phase} = chosen;
  const width = parts.layer.clientWidth;
  const handlers = {onSelect: select, onMoveStep: moveStep};

  const matches = matcher(state, timeline.answer);
  const table = () => check && tableView(check, {phase, layer, matches}, handlers);
  if (show(parts.table, [check, layer, phase, state.filter, state.faultsOnly], table)) {
    revealSelected(parts.table, `${timeline.name}\n${layer}`);
  }

  if (layer !== null) {
    const history = resources.history.follow("history", {...source, layer, phase});
    const values = resources.values.follow("values", {
      ...source,
      step: asked,
      layer,
      phase,
      channel: state.channel,
    });
    const ours = (data) =>
      data?.query.layer === layer && data.query.run === timeline.name ? data : null;
    show(
      parts.layer,
      [check, layer, phase],
      () => check && layerHeader(check, layer, phase, handlers),
    );
    show(
      parts.history,
      [history, step, width],
      () => history && historyView(history, step, width, handlers),
    );
    show(
      parts.values,
      [values, width, state.dark],
      () => values && valuesView(values, width, {onChannel: (channel) => update({channel})}),
    );
    parts.history.classList.toggle("stale", !ours(history));
    parts.values.classList.toggle("stale", !ours(values) || values.query.step !== asked);
  }

  const index = state.intermediateIndex;
  show(parts.download, [], () =>
    downloadView({onIndex: (text) => update({intermediateIndex: text}), onDownload: download}),
  );
  const input = parts.download.querySelector("input");
  if (input.value !== (index ?? "0-9")) input.value = index ?? "0-9";
  const wanted = index !== null || state.downloaded;
  const selection =
    wanted &&
    resources.selection.follow("selection", {...source, step: asked, index: index ?? "0-9"});
  input.setAttribute("aria-invalid", String(Boolean(selection?.error)));
  show(parts.selection, [selection, step], () => selectionView(selection, step));
}
