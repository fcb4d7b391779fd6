// The chosen layer's values: pictures, the error per channel, and the worst elements.

import {box, h, hideTooltip, pointer, showTooltip, svg} from "../dom.js";
import * as format from "../format.js";
import {clamp, ramp} from "../scales.js";

const BARS_HEIGHT = 44;
const GAP = 10;

export function valuesView(values, width, handlers) {
  const title = h("h3", {}, titleOf(values));
  // A loss or a metric is one number, which makes no picture.
  if (!values.is_batch && values.picture?.covers.every((length) => length === 1))
    return [h("div", {class: "heading"}, title), elementsTable(values.picture)];
  if (values.picture) {
    return [
      h(
        "div",
        {class: "heading"},
        title,
        h("small", {}, scope(values)),
        channelPicker(values, handlers),
      ),
      pictures(values, width),
      channelBars(values, width, handlers),
      worstElements(values.worst),
    ];
  }
  const {pooled, message} = values;
  if (!pooled) return null;
  return [
    h("div", {class: "heading"}, title),
    h("p", {class: "note", id: "no-values"}, message),
    pooled.difference.length > 0 && pooledPicture(values, width),
  ];
}

function titleOf({part, query}) {
  if (query.phase === "backward") return "Gradients";
  return part === "update" || part === "state" ? "Change in this step" : "Values";
}

/** Only a layer's outputs are known to have examples, positions and channels. */
function axesOf(isBatch) {
  return isBatch
    ? "examples and positions down, channels across."
    : "the last axis across, the others down.";
}

function scope({example, picture, is_batch: isBatch}) {
  const shown = picture.example ?? example;
  if (!isBatch) return shown === null ? null : `slice ${shown} of the first axis, the worst`;
  return shown === null ? "the whole batch" : `example ${shown}, the batch's worst`;
}

function channelPicker({channel, channels}, {onChannel}) {
  const all = channel === "all";
  const onchange = ({target}) => {
    if (target.value === "") return onChannel("all");
    target.value = clamp(Math.round(target.value), 0, channels - 1);
    onChannel(Number(target.value));
  };
  return h(
    "div",
    {class: "aside picker"},
    h(
      "label",
      {},
      "Channel",
      h("input", {
        id: "channel",
        type: "number",
        min: 0,
        max: channels - 1,
        value: !all && String(channel),
        placeholder: "all",
        onchange,
      }),
    ),
    h(
      "div",
      {class: "segments"},
      h(
        "button",
        {id: "all-channels", "aria-pressed": String(all), onclick: () => onChannel("all")},
        "All",
      ),
    ),
  );
}

function largest(...arrays) {
  return arrays.reduce(
    (most, array) =>
      array.reduce((a, b) => (Number.isFinite(b) ? Math.max(a, Math.abs(b)) : a), most),
    0,
  );
}

function pictures({picture, channel, is_batch: isBatch}, width) {
  const [rows, columns] = picture.size;
  // Wide pictures stand one above the other, so that their columns line up.
  const stacked = columns > 3 * rows;
  const across = stacked ? width : Math.floor((width - 2 * GAP) / 3);
  const size = {
    width: across,
    height: clamp((across * rows) / columns, 22, stacked ? 64 : Math.min(across * 1.2, 220)),
  };
  const onpointermove = (event) => {
    const [left, top] = pointer(event, event.currentTarget);
    const cell = (pixel, length, count) =>
      clamp(Math.floor((pixel / length) * count), 0, count - 1);
    const i = cell(top, size.height, rows) * columns + cell(left, size.width, columns);
    showTooltip(
      event,
      indexText(picture, i),
      ["reference", "target", "difference"].map((key) => [key, format.value(picture[key][i])]),
    );
  };
  const sides = largest(picture.reference, picture.target);
  const figure = (key, title, range, property) =>
    h(
      "figure",
      {"data-picture": key},
      h(
        "figcaption",
        {},
        title,
        h(
          "small",
          {},
          h("i", {class: "swatch ramp", style: `--ramp:var(${property})`}),
          `±${format.value(range, 2)}`,
        ),
      ),
      canvas(picture[key], picture.size, (value) => 0.5 + value / (2 * range || 1), property, {
        style: box(size),
        onpointermove,
        onpointerleave: hideTooltip,
      }),
    );
  const pooled = picture.covers.some((length, axis) => length > picture.size[axis]);
  const nonfinite = [picture.reference, picture.target].some(
    (side) => !side.every(Number.isFinite),
  );
  return [
    h(
      "div",
      {class: stacked ? "pictures stacked" : "pictures"},
      figure("reference", "Reference", sides, "--signed"),
      figure("target", "Target", sides, "--signed"),
      figure("difference", "Difference", largest(picture.difference), "--difference"),
    ),
    h(
      "p",
      {class: "facts"},
      `${picture.covers.map(format.whole).join(" × ")}: `,
      channel === "all" ? axesOf(isBatch) : `channel ${channel}.`,
      pooled && " Each pixel shows the worst element of its block.",
      nonfinite && [" ", h("i", {class: "swatch nonfinite"}), " NaN or Inf."],
    ),
  ];
}

function pooledPicture({pooled: {size, difference}, is_batch: isBatch}, width) {
  const range = largest(difference);
  const style = box({width, height: clamp(size[0] * 12, 24, 160)});
  return [
    h(
      "figure",
      {"data-picture": "pooled"},
      h(
        "figcaption",
        {},
        "Size of the difference, pooled",
        h("small", {}, `up to ${format.value(range, 2)}`),
      ),
      canvas(difference, size, (value) => 0.5 + value / (2 * range || 1), "--difference", {style}),
    ),
    h("p", {class: "facts"}, `With ${axesOf(isBatch)}`),
  ];
}

function canvas(values, [height, width], share, property, attributes) {
  const [colour, nonfinite] = [ramp(property), ramp("--nonfinite")()];
  const pixels = Uint32Array.from(values, (value) =>
    Number.isFinite(value) ? colour(share(value)) : nonfinite,
  );
  const element = h("canvas", {width, height, ...attributes});
  element
    .getContext("2d")
    .putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width), 0, 0);
  return element;
}

function channelBars({bars, channel: chosen, channels}, width, {onChannel}) {
  const most = largest(bars.error);
  const pitch = Math.min(width / bars.error.length, 48);
  const bar = (error, i) => {
    const channel = bars.channel[i];
    const finite = Number.isFinite(error);
    const height = finite ? Math.max((error / (most || 1)) * BARS_HEIGHT, 1) : BARS_HEIGHT;
    const place = {x: i * pitch, width: pitch - (pitch > 3 ? 1 : 0)};
    return svg(
      "g",
      {
        class: `bar${finite ? "" : " nonfinite"}${channel === chosen ? " chosen" : ""}`,
        onclick: () => onChannel(channel),
        onpointermove: (event) =>
          showTooltip(event, `channel ${channel}`, [
            ["rms difference", finite ? format.value(error, 3) : "NaN or Inf"],
          ]),
      },
      svg("rect", {...place, class: "target", height: BARS_HEIGHT}),
      svg("rect", {...place, y: BARS_HEIGHT - height, height}),
    );
  };
  const grouped = bars.error.length < channels && ", the worst of each group";
  return [
    h(
      "div",
      {class: "heading"},
      h("h3", {}, "Error per channel"),
      h(
        "small",
        {class: "aside"},
        `rms up to ${format.value(most, 2)} in ${format.count(channels, "channel")}`,
        grouped,
      ),
    ),
    svg(
      "svg",
      {id: "channels", width, height: BARS_HEIGHT, onpointerleave: hideTooltip},
      Array.from(bars.error, bar),
    ),
  ];
}

function worstElements(worst) {
  const heading = h("div", {class: "heading"}, h("h3", {}, "Worst elements"));
  if (!worst.reference.length)
    return [heading, h("p", {class: "facts"}, "Both sides are equal in every element.")];
  return [heading, elementsTable(worst)];
}

function elementsTable(elements) {
  const row = (_, i) =>
    h(
      "tr",
      {},
      [
        indexText(elements, i),
        format.value(elements.reference[i]),
        format.value(elements.target[i]),
        format.value(elements.difference[i], 3),
      ].map((text) => h("td", {}, text)),
    );
  const titles = ["Index", "Reference", "Target", "Difference"].map((title) => h("th", {}, title));
  return h(
    "table",
    {id: "worst"},
    h("thead", {}, h("tr", {}, titles)),
    h("tbody", {}, Array.from(elements.reference, row)),
  );
}

function indexText({index}, i) {
  return `[${index.map((axis) => axis[i]).join(", ")}]`;
}
