// The pieces of a line chart of errors over steps.

import {svg} from "../dom.js";
import {isFault} from "../format.js";
import {clamp, linear, ticks} from "../scales.js";

const MARK_PITCH = 8;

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
  const decades = most ? high - Math.floor(Math.log10(least)) : 8;
  const gap = Math.ceil(decades / (maxTicks - 1 - infinite));
  const low = high - gap * Math.ceil(decades / gap);
  const ceiling = infinite ? high + gap : high;
  const position = linear([low, ceiling], [bottom, top]);
  const scale = (value) => position(clamp(Math.log10(value), low, ceiling));
  scale.decades = Array.from({length: (high - low) / gap + 1}, (_, i) => high - i * gap);
  if (infinite) scale.decades.push(Infinity);
  return scale;
}

export function errorAxis(y, [left, right]) {
  const label = (decade) => ({0: "1", Infinity: "∞"})[decade] ?? `1e${decade}`;
  return y.decades.map((decade) =>
    svg(
      "g",
      {class: "axis", transform: `translate(0,${Math.round(y(10 ** decade)) + 0.5})`},
      svg("line", {x1: left, x2: right}),
      svg("text", {x: left - 6, dy: "0.32em", "text-anchor": "end"}, label(decade)),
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
