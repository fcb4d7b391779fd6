// The chosen layer: its verdict and its neighbours at the chosen step, and its error over time.

import {h, hideTooltip, pointer, showTooltip, svg} from "../dom.js";
import * as format from "../format.js";
import {hasPhases} from "../rows.js";
import {floorIndex, linear} from "../scales.js";
import {errorScale, faultMarks, line, stepAxis, valueAxis} from "./chart.js";
import {reproducerView} from "./download.js";
import {neighboursView} from "./neighbours.js";
import {badge} from "./table.js";
import {timeFacts} from "./times.js";

const HEIGHT = 132;
const REACH = 4;
const TESTS = {
  rms_ratio: "Whole tensor",
  scale_ratio: "Scale",
  channel_ratio: "Worst channel",
  element_ratio: "Worst element",
};

/** The layer's name, and buttons that go to the previous and the next `noun`. */
export function layerHeading(name, verdict, when, noun, {onMoveStep}) {
  const move = (by, glyph, title) =>
    h(
      "button",
      {id: `step-by${by}`, title, "aria-label": title, onclick: () => onMoveStep(by)},
      glyph,
    );
  const breakable = name.split(/(?<=\/)/).map((part) => [part, h("wbr", {})]);
  return h(
    "div",
    {class: "heading"},
    h("h2", {}, h("code", {id: "layer-name"}, breakable)),
    verdict && badge(verdict),
    h(
      "div",
      {class: "segments aside"},
      move(-1, "‹", `Previous ${noun}`),
      h("span", {id: "step"}, when),
      move(1, "›", `Next ${noun}`),
    ),
  );
}

export function layerHeader(check, name, phase, times, {onMoveStep, onSelect, onReproduce}) {
  const layer = [...check.layers, ...check.step_rows].find((each) => each.name === name);
  const metrics = layer?.[phase];
  const heading = layerHeading(name, metrics?.verdict, `step ${check.step}`, "check", {onMoveStep});
  const noun = format.NOUNS[layer?.part ?? "layer"];
  if (!metrics) {
    const text = `This check has no ${phase} result for this ${noun}.`;
    return [heading, h("p", {class: "facts"}, text)];
  }
  const facts = [
    `${noun[0].toUpperCase()}${noun.slice(1)} ${layer.index}`,
    layer.kind,
    layer.dtype,
    layer.shape.length > 0 && `[${layer.shape.join(", ")}]`,
    hasPhases(layer) && phase,
  ];
  if (metrics.nonfinite) facts.push(`${format.whole(metrics.nonfinite)} misplaced NaN or Inf`);
  if (metrics.harm >= 0) facts.push(`harm ${format.error(metrics.harm)}`);
  const other = phase === "forward" ? "backward" : "forward";
  const otherFault = format.isFault(format.VERDICTS.indexOf(layer[other]?.verdict));
  const source = [layer.source, layer.source_code].filter(Boolean).join(": ");
  if (layer.wrong_side && !otherFault) facts.push(`the ${layer.wrong_side} is wrong`);
  const tests = Object.entries(TESTS).filter(([key]) => !Number.isNaN(metrics[key]));
  const test = ([key, label]) =>
    h(
      "div",
      {class: metrics[key] > 1 && "over"},
      h("dt", {}, label),
      h("dd", {}, format.ratio(metrics[key]), h("small", {}, "limit")),
    );
  return [
    heading,
    h("p", {class: "facts"}, facts.filter(Boolean).join(" · ")),
    metrics.cause && h("p", {class: "cause"}, metrics.cause),
    source && !otherFault && h("p", {id: "layer-source"}, h("code", {}, source)),
    name === check.culprit && reproducerView({onReproduce}),
    otherFault &&
      h(
        "button",
        {id: "other-phase", class: "link", onclick: () => onSelect({phase: other})},
        `Its ${other} pass is at fault.`,
      ),
    tests.length > 0 && h("dl", {class: "tests"}, tests.map(test)),
    timeFacts(times, name),
    neighboursView(check, layer, phase, {onSelect}),
  ];
}

export function historyView(history, step, width, {onSelect}) {
  const {steps, verdict, own_error: own, carried_error: carried, limit} = history;
  const [left, right, bottom] = [36, width - 8, HEIGHT - 22];
  const extent = [steps[0], Math.max(steps.at(-1), steps[0] + 1)];
  const x = linear(extent, [left + 4, right]);
  const y = errorScale([own, carried, limit], [bottom, 6], 5);
  const xs = steps.map(x);
  const checkAt = (event) => {
    const [pixel] = pointer(event, event.currentTarget);
    const before = Math.max(floorIndex(xs, pixel), 0);
    const nearest = xs[before + 1] - pixel < pixel - xs[before] ? before + 1 : before;
    if (format.isFault(verdict[nearest])) return nearest;
    const fault = xs.findIndex(
      (each, i) => Math.abs(each - pixel) <= REACH && format.isFault(verdict[i]),
    );
    return fault < 0 ? nearest : fault;
  };
  const onpointermove = (event) => {
    const i = checkAt(event);
    const errors = Object.entries({"own error": own, limit, "carried error": carried});
    const lines = errors.map(([label, values]) => [label, format.error(values[i])]);
    showTooltip(event, `step ${steps[i]}`, [
      ["verdict", format.VERDICTS[verdict[i]] ?? "not in this check"],
      ...lines,
    ]);
  };
  const key = (kind, label) => h("span", {class: "key"}, h("i", {class: `stroke ${kind}`}), label);
  return [
    h(
      "div",
      {class: "heading"},
      h("h3", {}, "Error over time"),
      h(
        "small",
        {class: "aside keys"},
        key("own", "own"),
        key("limit", "its limit"),
        carried.some((error) => !Number.isNaN(error)) && key("carried", "carried"),
      ),
    ),
    svg(
      "svg",
      {
        width,
        height: HEIGHT,
        onpointermove,
        onpointerleave: hideTooltip,
        onclick: (event) => onSelect({step: steps[checkAt(event)]}),
      },
      valueAxis(y, [left, right]),
      stepAxis(extent, x, bottom),
      svg("line", {class: "rule", x1: x(step), x2: x(step), y1: 0, y2: bottom}),
      line("carried", xs, carried, y),
      line("limit", xs, limit, y),
      line("own", xs, own, y),
      faultMarks(xs, own, verdict, y),
    ),
  ];
}
