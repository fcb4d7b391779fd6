// What was stored about the step at which a NaN began, which is seldom a logged step.

import {h, svg} from "../dom.js";
import * as format from "../format.js";
import {linear} from "../scales.js";
import {line, sizeScale, stepAxis, valueAxis} from "./chart.js";
import {findingTitle} from "./findings.js";

const HEIGHT = 112;
const LISTED = 4;

export function nanView(finding, width) {
  const {kind, layer, step, evidence, losses} = finding;
  const nowhere = kind === "nan" ? "Its place is unknown" : "No layer is to blame";
  return [
    h("h2", {}, `${findingTitle(kind)}, at step ${step}`),
    h("p", {class: "facts"}, layer === null ? nowhere : ["In ", h("code", {}, layer)], "."),
    h("p", {class: "cause"}, evidence),
    losses.length > 0 && [
      h("h3", {}, "The batches' losses before it"),
      lossChart(finding, width),
      h("dl", {class: "tests"}, losses.slice(-LISTED).map(lossTile)),
    ],
  ];
}

function lossTile([step, loss]) {
  return h("div", {}, h("dt", {}, `step ${step}`), h("dd", {}, format.size(loss)));
}

function lossChart({step, losses}, width) {
  const [steps, values] = [0, 1].map((place) => losses.map((pair) => pair[place]));
  const [left, right, bottom] = [40, width - 8, HEIGHT - 22];
  const extent = [steps[0], step];
  const x = linear(extent, [left + 4, right]);
  const y = sizeScale([values], [bottom, 6], 4);
  return svg(
    "svg",
    {width, height: HEIGHT},
    valueAxis(y, [left, right]),
    stepAxis(extent, x, bottom),
    line("own", steps.map(x), values, y),
    svg("line", {class: "nan-rule", x1: x(step), x2: x(step), y1: 0, y2: bottom}),
  );
}
