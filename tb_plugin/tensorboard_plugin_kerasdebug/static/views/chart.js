// The pieces of a line chart of errors over steps.

import {svg} from "../dom.js";
import {isFault} from "../format.js";
import {clamp, linear, ticks} from "../scales.js";

const MARK_PITCH = 8;

/** A logarithmic scale over whole decades. Zero lies on its floor, and infinity on its ceiling. */
export function errorScale(series, [bottom, top], maxTicks) {
  let [least, most] = [Infinity, 0];
  for (const values of series) {
    for (const value of values) {
      if (value > 0 && value < Infinity)
        [least, most] = [Math.min(least, value), Math.max(most, value)];
    }
  }
  const high = most ? Math.floor(Math.log10(most)) + 1 : 0;
  const decades = most ? high - Math.floor(Math.log10(least)) : 8;
  const gap = Math.ceil(decades / (maxTicks - 1));
  const low = high - gap * Math.ceil(decades / gap);
  const position = linear([low, high], [bottom, top]);
  const scale = (value) => position(clamp(Math.log10(value), low, high));
  scale.decades = Array.from({length: (high - low) / gap + 1}, (_, i) => high - i * gap);
  return scale;
}

export function errorAxis(y, [left, right]) {
  return y.decades.map((decade) =>
    svg(
      "g",
      {class: "axis", transform: `translate(0,${Math.round(y(10 ** decade)) + 0.5})`},
      svg("line", {x1: left, x2: right}),
      svg("text", {x: left - 6, dy: "0.32em", "text-anchor": "end"}, decade ? `1e${decade}` : "1"),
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
      svg("text", {y: 16, "text-anchor": "middle"}, step),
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
  return svg("path", {class: `line ${kind}`, d: path});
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
