// The tab's entry: it lays the page out, looks for new logs, and has the panels draw.

import {address, request} from "./api.js";
import {h, show} from "./dom.js";
import * as host from "./host.js";
import {isStatistic, metricOf} from "./metrics.js";
import {CheckPanels} from "./panels/check.js";
import {MapsPanel} from "./panels/maps.js";
import {StatisticsPanels} from "./panels/statistics.js";
import {choose, faultsFirst, isNamed, joinRuns, metricsOf} from "./runs.js";
import {clamp, floorIndex} from "./scales.js";
import {followLink, schedule, state, update, watchState} from "./state.js";
import {answerView, emptyView, healthView, problemsView} from "./views/answer.js";
import {findingsView} from "./views/findings.js";
import {runsView} from "./views/runs.js";

const POLL_MS = 3000;
const SHEETS = ["base", "answer", "maps", "tables", "layer"];
const CATALOGS = ["timelines", "summaries"];

const parts = {};
const handlers = {onSelect: select, onMoveStep: moveStep, onSort: (sort) => update({sort})};
const maps = new MapsPanel(parts, handlers);
const checks = new CheckPanels(parts, handlers);
const statistics = new StatisticsPanels(parts, handlers);
const reloading = {};
let runs = [];
let chosen = null;
let scheduled = false;

const details = () => (isStatistic(chosen.metric) ? statistics : checks);
const resources = () => (runs.length ? [...maps.resources, ...details().resources] : []);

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
    h("div", {class: "column"}, layer),
  );
  return (parts.main = h(
    "main",
    {},
    part("top", "header"),
    part("check-note"),
    part("findings", "section", {"aria-label": "Findings"}),
    part("problems"),
    part("runs"),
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
      runs = joinRuns(state.timelines?.timelines ?? [], state.summaries?.summaries ?? []);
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
  const shown = new Set([...chosen.shown.map(({name}) => name), cell.run]);
  const metric = cell.metric ?? chosen.metric;
  Object.assign(chosen, {step: cell.step, layer: cell.layer});
  const pinned = {phase: chosen.phase, ...cell, metric: metric === "ratio" ? null : metric};
  update({...pinned, channel, shown, downloaded: false});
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
  parts.body.hidden = !runs.length;
  if (runs.length) {
    chosen = choose(runs, state);
    Object.assign(chosen, details().follow(chosen));
    if (state.run !== null && !loading && !isNamed(chosen.run, state.run)) {
      problems.push(`There is no run “${state.run}”, so this shows another.`);
    }
    drawAnswer();
    maps.draw(chosen);
    parts["download-card"].hidden = details() !== checks;
    parts["layer-card"].hidden = chosen.layer === null;
    details().draw(chosen);
    problems.push(...resources().map((resource) => resource.error));
  } else {
    show(parts.top, [loading], () => emptyView(loading));
    for (const id of ["check-note", "findings", "runs"]) show(parts[id], [], () => null);
  }
  const messages = [...new Set(problems.filter(Boolean))];
  show(parts.problems, messages, () => problemsView(messages));
  const waiting = (loading && !state.failure) || resources().some(({pending}) => pending);
  parts.main.setAttribute("aria-busy", String(waiting || scheduled));
}

function drawAnswer() {
  const {run, shown, layer, asked} = chosen;
  const names = new Set(shown.map(({name}) => name));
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
  const following = {step: null, layer: null, phase: null, channel: null};
  // A statistic would hide the next run's answer.
  const metric = () => (isStatistic(state.metric) ? null : state.metric);
  show(parts.runs, [runs, run, ...shown], () =>
    runsView(faultsFirst(runs), run, names, {
      onChoose: (name) =>
        update({run: name, ...following, metric: metric(), shown: names.add(name)}),
      onShow: (name, wanted) => {
        names[wanted ? "add" : "delete"](name);
        update({run: run.name, shown: names});
      },
    }),
  );
}
