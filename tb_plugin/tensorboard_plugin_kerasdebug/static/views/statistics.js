// The summaries' statistics: every layer at the chosen step, and the chosen layer over time.

import {h, hideTooltip, pointer, showTooltip, svg} from "../dom.js";
import * as format from "../format.js";
import {METRICS, STATISTICS} from "../metrics.js";
import {floorIndex, linear} from "../scales.js";
import {
  faultMarks,
  finiteOnly,
  line,
  linearScale,
  sizeScale,
  stepAxis,
  valueAxis,
} from "./chart.js";
import {layerHeading} from "./layer.js";
import {NAME_COLUMN, shownOf, tableView} from "./table.js";
import {timeColumns, timeFacts, timedLayers, timesNote} from "./times.js";

const HEIGHT = 104;
const NOT_LOGGED = [NaN, NaN];

/** A statistic comes as its least and greatest value, which differ where steps were merged. */
function range(metric, ends = NOT_LOGGED) {
  return [...new Set(ends.map((end) => METRICS[metric].text(end)))].join(" to ");
}

const when = ({step, last}) => (step === last ? `step ${step}` : `steps ${step} to ${last}`);

function notLogged(column) {
  const asked = column.query.step;
  if (asked >= column.step && asked <= column.last) return null;
  const text = `Step ${asked} was not logged, so these are from ${when(column)}.`;
  return h("p", {class: "note"}, text);
}

export function statisticsTable(column, options, handlers) {
  const logged = new Set(column.layers.map(({name}) => name));
  const others = timedLayers(options.times).filter((name) => !logged.has(name));
  const layers = [...column.layers, ...others.map((name) => ({name}))];
  const statistic = (metric) => ({
    title: METRICS[metric].title,
    help: METRICS[metric].help,
    kind: "statistic",
    rank: (layer) => layer[metric]?.[1],
    cell: ({[metric]: ends}) =>
      h("span", {class: ends?.[1] === Infinity && "badge fault"}, range(metric, ends)),
  });
  const columns = [NAME_COLUMN, ...STATISTICS.map(statistic), ...timeColumns(options.times)];
  return [
    h(
      "div",
      {class: "heading"},
      h("h2", {}, `Layers at ${when(column)}`),
      h("small", {}, shownOf(layers.filter(options.matches).length, layers.length)),
    ),
    notLogged(column),
    timesNote(options.times),
    layers.length > 0 && tableView(columns, layers, options, handlers),
  ];
}

export function statisticsHeader(column, name, times, handlers) {
  const layer = column.layers.find((each) => each.name === name);
  const tile = (metric) =>
    h(
      "div",
      {class: layer[metric][1] === Infinity && "over", title: METRICS[metric].help},
      h("dt", {}, METRICS[metric].title),
      h("dd", {}, range(metric, layer[metric])),
    );
  return [
    layerHeading(name, null, when(column), "logged step", handlers),
    notLogged(column),
    layer
      ? h("dl", {class: "tests"}, STATISTICS.map(tile))
      : h("p", {class: "facts"}, "No statistics were logged for this layer."),
    timeFacts(times, name),
  ];
}

export function statisticsCharts(history, step, width, handlers) {
  const logged = STATISTICS.filter((metric) => history[metric]?.[1].some((x) => !Number.isNaN(x)));
  return logged.map((metric) => [
    h("div", {class: "heading"}, h("h3", {}, METRICS[metric].title)),
    chart(metric, history, step, width, handlers),
  ]);
}

function chart(metric, {steps, [metric]: [lows, highs]}, step, width, {onSelect}) {
  const [left, right, bottom] = [40, width - 8, HEIGHT - 22];
  const extent = [steps[0], Math.max(steps.at(-1), steps[0] + 1)];
  const x = linear(extent, [left + 4, right]);
  const y =
    metric === "sparsity"
      ? linearScale([0, 1], [bottom, 6], (share) => `${100 * share}%`)
      : sizeScale([lows, highs], [bottom, 6], 4);
  const xs = steps.map(x);
  const columnAt = (event) => {
    const [pixel] = pointer(event, event.currentTarget);
    const before = Math.max(floorIndex(xs, pixel), 0);
    return xs[before + 1] - pixel < pixel - xs[before] ? before + 1 : before;
  };
  const onpointermove = (event) => {
    const i = columnAt(event);
    const title = METRICS[metric].title.toLowerCase();
    showTooltip(event, `step ${steps[i]}`, [[title, range(metric, [lows[i], highs[i]])]]);
  };
  const verdicts = Array.from(highs, (high) => (high === Infinity ? format.NONFINITE : format.OK));
  return svg(
    "svg",
    {
      "data-metric": metric,
      width,
      height: HEIGHT,
      onpointermove,
      onpointerleave: hideTooltip,
      onclick: (event) => onSelect({step: steps[columnAt(event)], metric}),
    },
    valueAxis(y, [left, right]),
    stepAxis(extent, x, bottom),
    svg("line", {class: "rule", x1: x(step), x2: x(step), y1: 0, y2: bottom}),
    line("own", xs, finiteOnly(lows), y),
    line("own", xs, finiteOnly(highs), y),
    faultMarks(xs, highs, verdicts, y),
  );
}
