// What stands above and below the heat maps.

import {h} from "../dom.js";
import {SCALES} from "./cells.js";

export function controlsView(state, {onChange, onZoom, onReset}) {
  const choice = (key, value, label, title, disabled = false) =>
    h(
      "button",
      {
        id: `${key}-${value}`,
        title,
        disabled,
        "aria-pressed": String(state[key] === value),
        onclick: () => onChange({[key]: value}),
      },
      label,
    );
  const group = (label, ...buttons) =>
    h("div", {class: "segments", role: "group", "aria-label": label}, buttons);
  const action = (id, label, title, onclick) =>
    h("button", {id, title, "aria-label": title, onclick}, label);
  const depths = [Infinity, ...Array.from({length: state.nesting}, (_, level) => level + 1)];
  const backward = state.hasBackward ? "The gradients" : "Gradients were not compared";
  return [
    group(
      "Error",
      choice(
        "metric",
        "ratio",
        "Own",
        "Each layer's own error, when it is fed the reference's inputs",
      ),
      choice("metric", "carried_error", "Carried", "The error that has built up by this layer"),
    ),
    group(
      "Phase",
      choice("phase", "forward", "Forward", "The layers' outputs"),
      choice("phase", "backward", "Backward", backward, !state.hasBackward),
    ),
    h("input", {
      id: "filter",
      type: "search",
      placeholder: "Filter layers",
      "aria-label": "Filter layers by name",
      value: state.filter,
      oninput: ({target}) => onChange({filter: target.value}),
    }),
    h(
      "label",
      {},
      h("input", {
        id: "faults-only",
        type: "checkbox",
        checked: state.faultsOnly,
        onchange: ({target}) => onChange({faultsOnly: target.checked}),
      }),
      "Faults only",
    ),
    state.nesting > 0 &&
      h(
        "select",
        {
          id: "depth",
          "aria-label": "Fold by nesting",
          onchange: ({target}) => onChange({depth: Number(target.value), toggled: new Set()}),
        },
        depths.map((depth) =>
          h(
            "option",
            {value: depth, selected: depth === state.depth},
            depth === Infinity ? "Unfolded" : `Fold to level ${depth}`,
          ),
        ),
      ),
    group(
      "Zoom",
      action("zoom-out", "−", "Zoom out", () => onZoom(2)),
      action("zoom-in", "+", "Zoom in", () => onZoom(0.5)),
      action("zoom-reset", "Fit", "Show everything", onReset),
    ),
  ];
}

export function legendView(metric) {
  const {title, ends} = SCALES[metric];
  const key = (kind, glyph, label) =>
    h("span", {class: "key"}, h("i", {class: `swatch ${kind}`}, glyph), label);
  return [
    h(
      "span",
      {class: "key"},
      title,
      h("span", {class: "end"}, ends[0]),
      h("i", {class: "swatch ramp"}),
      h("span", {class: "end"}, ends[1]),
    ),
    key("fault", "✕", "fault"),
    key("unchecked", "", "unchecked"),
    h("span", {class: "hint"}, "Drag zooms · Shift-drag pans · arrow keys move"),
  ];
}
