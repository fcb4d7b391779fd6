// The pieces of a line chart over steps.

import {svg} from "../dom.js";
import {isFault, power, value} from "../format.js";
import {clamp, linear, ticks} from "../scales.js";

const MARK_PITCH = 8;
const OWN_LINE_GAP = 16;

/** A logarithmic scale over whole decades. Zero lies on its floor; infinity gets a tick above. */
export function errorScale(series, [bottom, top], maxTicks) {
  let [least, most, infinite] = [Infinity, 0, false];
  for (const values of series) {
    for (const value of values) {
      if (value === Infinity) infinite = true;
      else if (value > 0) [least, most] = [Math.min(least, value), Math.max(most, value)];
    }
  }
  const high = most ? Math.floor(Math.log10(most)) + 1 : 0;
  const span = most ? high - Math.floor(Math.log10(least)) : 8;
  const gap = Math.ceil(span / (maxTicks - 1 - infinite));
  const low = high - gap * Math.ceil(span / gap);
  const ceiling = infinite ? high + gap : high;
  const position = linear([low, ceiling], [bottom, top]);
  const scale = (value) => position(clamp(Math.log10(value), low, ceiling));
  const decades = Array.from({length: (high - low) / gap + 1}, (_, i) => high - i * gap);
  scale.marks = decades.map((decade) => [10 ** decade, power(decade)]);
  if (infinite) scale.marks.push([Infinity, "∞"]);
  return scale;
}

export function linearScale([low, high], pixels, label = (mark) => value(mark, 3)) {
  const position = linear([low, high], pixels);
  const scale = (number) => position(clamp(number, low, high));
  scale.marks = [low, (low + high) / 2, high].map((mark) => [mark, label(mark)]);
  return scale;
}

/** A scale for statistics, where infinity stands for NaN or Inf. That gets a line of its own. */
export function sizeScale(series, [bottom, top], maxTicks) {
  const all = series.flatMap((values) => [...values]);
  const finite = all.filter(Number.isFinite);
  if (!all.includes(Infinity)) return finiteScale(finite, [bottom, top], maxTicks);
  const below = finiteScale(finite, [bottom, top + OWN_LINE_GAP], maxTicks);
  const scale = (number) => (number === Infinity ? top : below(number));
  scale.marks = [...(finite.length ? below.marks : []), [Infinity, "NaN"]];
  return scale;
}

/** Linear for values within a decade, whose changes a logarithm would flatten, or below zero. */
function finiteScale(values, pixels, maxTicks) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  if (!values.some(Boolean)) return linearScale([0, 1], pixels);
  if (least >= 0 && most >= 10 * Math.min(...values.filter(Boolean)))
    return (least ? errorScale : scaleWithZero)([values], pixels, maxTicks);
  const unit = 2 * 10 ** Math.floor(Math.log10(Math.max(most, -least) / 2));
  const [low, high] = [Math.floor(Math.min(least, 0) / unit), Math.ceil(Math.max(most, 0) / unit)];
  return linearScale([low * unit, high * unit], pixels);
}

/** Zero gets a line of its own, since on the lowest decade it would pass for a small number. */
function scaleWithZero(series, [bottom, top], maxTicks) {
  const above = errorScale(series, [bottom - OWN_LINE_GAP, top], maxTicks - 1);
  const scale = (number) => (number === 0 ? bottom : above(number));
  scale.marks = [...above.marks, [0, "0"]];
  return scale;
}

/** Leaves out what was NaN or Inf, since a line up to it would look like a climb. */
export const finiteOnly = (values) => values.map((each) => (Number.isFinite(each) ? each : NaN));

export function valueAxis(y, [left, right]) {
  return y.marks.map(([mark, label]) =>
    svg(
      "g",
      {class: "axis", transform: `translate(0,${Math.round(y(mark)) + 0.5})`},
      svg("line", {x1: left, x2: right}),
      svg("text", {x: left - 6, dy: "0.32em", "text-anchor": "end"}, label),
    ),
  );
}

export function stepAxis(steps, x, top) {
  const count = (x(steps[1]) - x(steps[0])) / (44 + 7 * String(Math.round(steps[1])).length);
  return ticks(steps, count).map((step) =>
    svg(
      "g",
      {class: "axis steps", transform: `translate(${Math.round(x(step)) + 0.5},${top})`},
      svg("line", {y2: 4}),
      svg("text", {y: 16, "text-anchor": x(steps[1]) - x(step) < 12 ? "end" : "middle"}, step),
    ),
  );
}

/** A line that keeps each pixel's extremes, and breaks where nothing was measured. */
export function line(kind, xs, values, y) {
  let [path, open] = ["", false];
  for (let i = 0; i < xs.length;) {
    const pixel = Math.round(xs[i]);
    let [least, most] = [Infinity, -Infinity];
    do {
      if (values[i] < least) least = values[i];
      if (values[i] > most) most = values[i];
    } while (++i < xs.length && Math.round(xs[i]) === pixel);
    if (most >= least)
      path += `${open ? "L" : "M"}${pixel},${y(least).toFixed(1)}V${y(most).toFixed(1)}`;
    open = most >= least;
  }
  const isDot = !path.includes("L");
  return svg("path", {class: `line ${kind}${isDot ? " dot" : ""}`, d: path});
}

/** A diamond on each fault. One with no error to show, such as a NaN, stands at the top. */
export function faultMarks(xs, values, verdicts, y) {
  const points = new Map();
  verdicts.forEach((code, i) => {
    if (!isFault(code)) return;
    const [left, top] = [Math.round(xs[i]), Math.round(y(values[i] || Infinity))];
    const square = [left, top].map((pixel) => Math.floor(pixel / MARK_PITCH)).join();
    if (!points.has(square)) points.set(square, `M${left},${top - 3.5}`);
  });
  return svg("path", {
    class: "fault-marks",
    d: [...points.values()].map((move) => `${move}l3.5,3.5l-3.5,3.5l-3.5,-3.5z`).join(""),
  });
}
