// The chosen layer: its verdict and its neighbours at the chosen step, and its error over time.

import {h, hideTooltip, pointer, showTooltip, svg} from "../dom.js";
import * as format from "../format.js";
import {floorIndex, linear} from "../scales.js";
import {errorAxis, errorScale, faultMarks, line, stepAxis} from "./chart.js";
import {neighboursView} from "./neighbours.js";
import {badge} from "./table.js";

const HEIGHT = 132;
const REACH = 4;
const TESTS = {
  rms_ratio: "Whole tensor",
  scale_ratio: "Scale",
  channel_ratio: "Worst channel",
  element_ratio: "Worst element",
};

export function layerHeader(check, name, phase, {onMoveStep, onSelect}) {
  const layer = check.layers.find((each) => each.name === name);
  const metrics = layer?.[phase];
  const move = (by, glyph, title) =>
    h(
      "button",
      {id: `step-by${by}`, title, "aria-label": title, onclick: () => onMoveStep(by)},
      glyph,
    );
  const breakable = name.split(/(?<=\/)/).map((part) => [part, h("wbr", {})]);
  const heading = h(
    "div",
    {class: "heading"},
    h("h2", {}, h("code", {id: "layer-name"}, breakable)),
    metrics && badge(metrics.verdict),
    h(
      "div",
      {class: "segments aside"},
      move(-1, "‹", "Previous check"),
      h("span", {id: "step"}, `step ${check.step}`),
      move(1, "›", "Next check"),
    ),
  );
  if (!metrics)
    return [heading, h("p", {class: "facts"}, `This check has no ${phase} result for this layer.`)];
  const facts = [
    `Layer ${layer.index}`,
    layer.kind,
    layer.dtype,
    `[${layer.shape.join(", ")}]`,
    phase,
  ];
  if (metrics.nonfinite) facts.push(`${format.whole(metrics.nonfinite)} misplaced NaN or Inf`);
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
    !Number.isNaN(metrics.ratio) && h("dl", {class: "tests"}, Object.entries(TESTS).map(test)),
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
        key("carried", "carried"),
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
      errorAxis(y, [left, right]),
      stepAxis(extent, x, bottom),
      svg("line", {class: "rule", x1: x(step), x2: x(step), y1: 0, y2: bottom}),
      line("carried", xs, carried, y),
      line("limit", xs, limit, y),
      line("own", xs, own, y),
      faultMarks(xs, own, verdict, y),
    ),
  ];
}
