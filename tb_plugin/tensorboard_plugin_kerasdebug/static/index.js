// The tab's entry: it lays the page out, looks for new logs, and has the panels draw.

import {Resource, address, request} from "./api.js";
import {h, show} from "./dom.js";
import {groupRuns} from "./experiments.js";
import * as host from "./host.js";
import {isStatistic, metricOf} from "./metrics.js";
import {CheckPanels} from "./panels/check.js";
import {MapsPanel} from "./panels/maps.js";
import {RunsPanel} from "./panels/runs.js";
import {StatisticsPanels} from "./panels/statistics.js";
import {choose, joinRuns, metricsOf} from "./runs.js";
import {clamp, floorIndex} from "./scales.js";
import {followLink, schedule, state, update, watchState} from "./state.js";
import {answerView, emptyView, healthView, problemsView} from "./views/answer.js";
import {findingsView} from "./views/findings.js";
import {nanView} from "./views/nan.js";

const POLL_MS = 3000;
const SHEETS = ["base", "runs", "answer", "maps", "tables", "layer"];
const CATALOGS = ["timelines", "summaries"];

const parts = {};
const handlers = {onSelect: select, onMoveStep: moveStep, onSort: (sort) => update({sort})};
const maps = new MapsPanel(parts, handlers);
const checks = new CheckPanels(parts, handlers);
const statistics = new StatisticsPanels(parts, handlers);
const picker = new RunsPanel(parts);
const layerRuns = new Resource(schedule);
const reloading = {};
let experiments = [];
let revision = 0;
let chosen = null;
let scheduled = false;

const details = () => (isStatistic(chosen.metric) ? statistics : checks);
const resources = () =>
  experiments.length ? [layerRuns, ...maps.resources, ...details().resources] : [];

export async function render() {
  const sheets = SHEETS.map((name) =>
    h("link", {rel: "stylesheet", href: `./static/styles/${name}.css`}),
  );
  const styled = sheets.map((x) => new Promise((resolve) => x.addEventListener("load", resolve)));
  document.documentElement.lang = "en";
  document.head.append(...sheets);
  watchState(drawSoon);
  followLink();
  for (const route of CATALOGS) poll(route, true);
  await Promise.all(styled);
  document.body.append(layout());
  host.watchTheme((dark) => {
    document.documentElement.classList.toggle("dark", dark);
    update({dark});
  });
  host.watchLink(followLink);
  host.watchReload(() => CATALOGS.forEach(reload));
  new ResizeObserver(schedule).observe(document.body);
}

function layout() {
  const part = (id, tag = "div", attributes = {}) => (parts[id] = h(tag, {id, ...attributes}));
  const card = (id, ...children) => (parts[id] = h("section", {id, class: "card"}, children));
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
    h("div", {class: "column"}, timeline, download, card("table")),
    h("div", {class: "column"}, card("nan-card", part("nan")), layer),
  );
  return (parts.main = h(
    "main",
    {},
    part("runs", "nav", {"aria-label": "Experiments"}),
    part("run-name", "p"),
    part("top", "header"),
    part("check-note"),
    part("findings", "section", {"aria-label": "Findings"}),
    part("problems"),
    parts.body,
  ));
}

/** Each list has a loop of its own, so that checks never wait for a long file of histograms. */
async function poll(route, isFirst = false) {
  const started = performance.now();
  if (isFirst || host.isVisible()) await reload(route);
  // Searching a huge log directory must not keep the server busy.
  const delay = isFirst ? POLL_MS : Math.max(POLL_MS, 10 * (performance.now() - started));
  setTimeout(() => poll(route), delay);
}

async function reload(route) {
  const attempt = (reloading[route] = request(address(route)));
  try {
    const catalog = await attempt;
    if (attempt !== reloading[route]) return;
    for (const resource of chosen ? resources() : []) resource.retry();
    if (JSON.stringify(catalog) !== JSON.stringify(state[route])) {
      state[route] = catalog;
      const runs = joinRuns(state.timelines?.timelines ?? [], state.summaries?.summaries ?? []);
      [experiments, revision] = [groupRuns(runs), revision + 1];
    }
    update({failure: ""});
  } catch (error) {
    update({failure: error.message});
  }
}

function drawSoon() {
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
  const cell = {run: chosen.run.name, step: chosen.step, layer: chosen.layer, ...changes};
  const channel = cell.layer === chosen.layer ? state.channel : null;
  // After a click on another run's map, both maps stay where they are.
  const also = cell.run === chosen.run.name ? state.also : chosen.shown.map(({name}) => name);
  const metric = cell.metric ?? chosen.metric;
  Object.assign(chosen, {step: cell.step, layer: cell.layer});
  const pinned = {phase: chosen.phase, ...cell, metric: metric === "ratio" ? null : metric};
  update({...pinned, channel, also, downloaded: false, downloadError: ""});
}

function moveStep(by) {
  const steps = details().steps;
  if (!steps?.length) return;
  const step = steps[clamp(Math.max(floorIndex(steps, chosen.step), 0) + by, 0, steps.length - 1)];
  select({step});
  reveal(step);
}

function reveal(step) {
  const [low, high] = state.steps ?? [-Infinity, Infinity];
  if (step < low || step >= high)
    update({steps: [step - (high - low) / 2, step + (high - low) / 2]});
}

function selectFinding(finding) {
  const metric = [metricOf(finding), chosen.metric].find((x) => metricsOf(chosen.run).includes(x));
  select({layer: finding.layer ?? chosen.layer, step: finding.step, metric});
  reveal(finding.step);
}

function draw() {
  const loading = CATALOGS.some((route) => !state[route]);
  const problems = [state.failure, ...CATALOGS.flatMap((route) => state[route]?.problems ?? [])];
  parts.body.hidden = !experiments.length;
  if (experiments.length) {
    chosen = choose(experiments, state, runsWithLayer());
    Object.assign(chosen, details().follow(chosen));
    if (!loading) problems.push(...chosen.missing);
    picker.draw(chosen);
    drawAnswer();
    maps.draw(chosen);
    parts["download-card"].hidden = details() !== checks;
    parts["layer-card"].hidden = chosen.layer === null;
    details().draw(chosen);
    problems.push(...resources().map((resource) => resource.error));
  } else {
    show(parts.top, [loading], () => emptyView(loading));
    for (const id of ["check-note", "findings", "runs", "run-name"])
      show(parts[id], [], () => null);
  }
  const messages = [...new Set(problems.filter(Boolean))];
  show(parts.problems, messages, () => problemsView(messages));
  const waiting = (loading && !state.failure) || resources().some(({pending}) => pending);
  parts.main.setAttribute("aria-busy", String(waiting || scheduled));
}

function runsWithLayer() {
  if (state.layer === null) return null;
  const found = layerRuns.follow("layer_runs", {layer: state.layer, revision});
  return found?.query.layer === state.layer ? found.runs : null;
}

function drawAnswer() {
  const {run, layer, asked} = chosen;
  const {name, revision} = run.timeline ?? run.summary;
  const onSelect = (cell) =>
    select({...cell, ...(isStatistic(chosen.metric) && {metric: "ratio"})});
  show(parts.top, [name, revision], () =>
    run.timeline ? answerView(run.timeline, {onSelect}) : healthView(run.summary),
  );
  const current = run.findings.find((x) => x.step === asked && (x.layer ?? layer) === layer);
  show(parts.findings, [run.summary, !run.timeline, current], () =>
    findingsView(run, current, {onSelect: selectFinding}),
  );
  const nan = current?.is_nan ? current : null;
  parts["nan-card"].hidden = nan === null;
  const width = parts.nan.clientWidth;
  show(parts.nan, [nan, width], () => nan && nanView(nan, width));
}
