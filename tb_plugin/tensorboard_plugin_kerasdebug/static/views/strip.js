// The chart above a heat map: the outputs' error over a timeline, and the loss over statistics.

import {hideTooltip, pointer, showTooltip, svg} from "../dom.js";
import * as format from "../format.js";
import {isStatistic} from "../metrics.js";
import {clamp, floorIndex} from "../scales.js";
import {errorScale, faultMarks, finiteOnly, line, sizeScale, valueAxis} from "./chart.js";

const HEIGHT = 68;
// How far from the pointer a thin fault is still picked, in pixels.
export const REACH = 4;

const hasNoLoss = (grid) => isStatistic(grid.metric) && grid.output.error.every(Number.isNaN);

export function stripLabel(grid) {
  return !hasNoLoss(grid) && (isStatistic(grid.metric) ? "Loss" : "Output error");
}

/** A tooltip's line for the steps of a column. */
export function stepsLine({first, last, checks, metric}, column) {
  if (checks[column] === 1) return ["step", first[column]];
  const which = isStatistic(metric) ? "most extreme" : "worst";
  return [
    "steps",
    `${first[column]} to ${last[column]}, ${which} of ${format.whole(checks[column])}`,
  ];
}

/** `nans` are the run's findings of a NaN. */
export function stripView(grid, nans, x, width, {onSelect}) {
  if (hasNoLoss(grid)) return null;
  const {error, verdict} = grid.output;
  const isLoss = isStatistic(grid.metric);
  const y = (isLoss ? sizeScale : errorScale)([error], [HEIGHT - 14, 6], 3);
  const xs = grid.first.map((first) => clamp(x(first), 0, width));
  // Statistics come for the whole run, whatever the zoom.
  const isSeen = (column) => x(grid.next[column]) > 0 && x(grid.first[column]) <= width;
  const seen = error.map((value, column) => (isSeen(column) ? value : NaN));
  const verdicts = verdict.map((code, column) => (isSeen(column) ? code : format.OK));
  const columnAt = (event) => {
    const [left] = pointer(event, event.currentTarget);
    const near = [...xs.keys()].find(
      (column) => format.isFault(verdicts[column]) && Math.abs(xs[column] - left) <= REACH,
    );
    return near ?? Math.max(floorIndex(grid.first, x.invert(left)), 0);
  };
  const onpointermove = (event) => {
    const column = columnAt(event);
    const lines = isLoss
      ? [["loss", format.size(error[column])]]
      : [
          ["verdict", format.VERDICTS[verdict[column]]],
          ["error", format.error(error[column])],
        ];
    const title = isLoss ? "The batch's loss" : "The model's outputs";
    showTooltip(event, title, [stepsLine(grid, column), ...lines]);
  };
  const onclick = (event) =>
    onSelect(null, grid.first[columnAt(event)], grid.last[columnAt(event)]);
  return svg(
    "svg",
    {
      width,
      height: HEIGHT,
      onpointerleave: hideTooltip,
      ...(xs.length && {onpointermove, onclick}),
    },
    valueAxis(y, [0, width]),
    line("own", xs, isLoss ? finiteOnly(seen) : seen, y),
    faultMarks(xs, error, verdicts, y),
    nans.map(({step}) => nanMark(step, x(step), width)),
  );
}

function nanMark(step, left, width) {
  if (left < 0 || left > width) return null;
  const side = left > width / 2 ? {x: left - 5, "text-anchor": "end"} : {x: left + 5};
  return [
    svg("line", {class: "nan-rule", x1: left, x2: left, y1: 0, y2: HEIGHT}),
    svg("text", {class: "nan-label", y: HEIGHT - 3, ...side}, `NaN from step ${step}`),
  ];
}
