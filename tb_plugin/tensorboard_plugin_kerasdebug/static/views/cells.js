// Paints a heat map's cells. Where cells share a pixel, the worst wins.

import {OK, UNCHECKED, isFault} from "../format.js";
import {SHADES} from "../metrics.js";
import {clamp, ramp} from "../scales.js";

// A pixel's level: 0 for nothing, then the shades of a healthy cell, then these.
const HATCHED = SHADES + 1;
const FAULT = SHADES + 2;
// A fault is never drawn smaller than this, in CSS pixels.
const FAULT_SIZE = 5;
const GAP_FROM = 7;
const CROSS_FROM = 9;

/** `x` and `y` take a step and a place in `rows` to CSS pixels. */
export function paintCells(canvas, {grid, scale, rows, x, y, width, height}) {
  const density = devicePixelRatio;
  canvas.width = Math.max(Math.round(width * density), 1);
  canvas.height = Math.max(Math.round(height * density), 1);
  const span = (from, to, size) => {
    if (to <= 0 || from >= size / density) return null;
    const start = clamp(Math.round(from * density), 0, size - 1);
    const gap = to - from >= GAP_FROM ? Math.round(density) : 0;
    return [start, clamp(Math.round(to * density) - gap, start + 1, size)];
  };
  const across = Array.from(grid.first, (first, column) =>
    span(x(first), x(grid.next[column]), canvas.width),
  );
  const levels = new Uint8Array(canvas.width * canvas.height);
  const faults = [];
  const line = new Uint8Array(canvas.width);
  rows.forEach(({members}, place) => {
    const down = span(y(place), y(place + 1), canvas.height);
    if (!down) return;
    line.fill(0);
    across.forEach((columns, column) => {
      if (!columns) return;
      let level = 0;
      for (const member of members) {
        const cell = column * grid.rows.length + member;
        level = Math.max(level, levelOf(grid.verdict[cell], scale.rank(grid.value[cell])));
      }
      if (level === FAULT) faults.push([...columns, ...down]);
      for (let i = columns[0]; i < columns[1]; i++) line[i] = Math.max(line[i], level);
    });
    for (
      let start = down[0] * canvas.width;
      start < down[1] * canvas.width;
      start += canvas.width
    ) {
      for (let i = 0; i < line.length; i++)
        if (line[i] > levels[start + i]) levels[start + i] = line[i];
    }
  });
  const context = canvas.getContext("2d");
  context.putImageData(colour(levels, scale, canvas.width, density), 0, 0);
  markFaults(context, faults, density);
}

function levelOf(code, rank) {
  if (code === OK) return 1 + rank;
  return code === UNCHECKED ? HATCHED : isFault(code) ? FAULT : 0;
}

function colour(levels, scale, width, density) {
  const [healthy, hatch] = [ramp(scale.ramp), ramp("--hatch")];
  const shades = Array.from({length: SHADES}, (_, rank) => healthy(scale.shade(rank)));
  const palette = Uint32Array.of(0, ...shades, hatch(0), ramp("--fault")());
  const [stripe, period] = [hatch(1), Math.round(6 * density)];
  const pixels = new Uint32Array(levels.length);
  for (let i = 0; i < levels.length; i++) {
    const striped =
      levels[i] === HATCHED && ((i % width) + Math.floor(i / width)) % period < period / 3;
    pixels[i] = striped ? stripe : palette[levels[i]];
  }
  return new ImageData(new Uint8ClampedArray(pixels.buffer), width);
}

/** Widens a thin fault and sets it off with a rim, and crosses a wide one: colour is not enough. */
function markFaults(context, faults, density) {
  const style = getComputedStyle(document.documentElement);
  const least = FAULT_SIZE * density;
  const grow = (start, stop, size) =>
    stop - start >= least
      ? [start, stop - start]
      : [clamp(Math.round((start + stop - least) / 2), 0, size - least), least];
  const boxes = faults.map(([left, right, top, bottom]) => [
    ...grow(left, right, context.canvas.width),
    ...grow(top, bottom, context.canvas.height),
  ]);
  for (const [property, rim] of [
    ["--card", density],
    ["--fault", 0],
  ]) {
    context.fillStyle = style.getPropertyValue(property);
    for (const [left, width, top, height] of boxes)
      context.fillRect(left - rim, top - rim, width + 2 * rim, height + 2 * rim);
  }
  context.beginPath();
  for (const [left, width, top, height] of boxes) {
    if (Math.min(width, height) < CROSS_FROM * density) continue;
    const [x, y, arm] = [
      left + width / 2,
      top + height / 2,
      Math.min(width / 4, height / 4, 3.5 * density),
    ];
    for (const side of [-arm, arm]) {
      context.moveTo(x - arm, y - side);
      context.lineTo(x + arm, y + side);
    }
  }
  context.strokeStyle = style.getPropertyValue("--on-fault");
  context.lineWidth = 1.5 * density;
  context.lineCap = "round";
  context.stroke();
}
