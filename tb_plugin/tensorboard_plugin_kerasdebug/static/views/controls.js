// What stands above and below the heat maps.

import {h} from "../dom.js";
import {ERRORS, METRICS, STATISTICS, isStatistic} from "../metrics.js";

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
  const metrics = (label, keys) =>
    keys.some((key) => state.available.includes(key)) &&
    group(
      label,
      keys.map((key) => {
        const isLogged = state.available.includes(key);
        const {label, help} = METRICS[key];
        return choice("metric", key, label, isLogged ? help : "This was not logged", !isLogged);
      }),
    );
  return [
    metrics("Error", ERRORS),
    metrics("Statistic", STATISTICS),
    !isStatistic(state.metric) &&
      group(
        "Phase",
        choice("phase", "forward", "Forward", "The layers' outputs"),
        choice("phase", "backward", "Backward", backward, !state.hasBackward),
      ),
    h("input", {
      id: "filter",
      type: "search",
      placeholder: "Filter",
      "aria-label": "Filter layers by name",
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

export function legendView(grid, hasFindings) {
  const {title, scale} = METRICS[grid.metric];
  const {ends, ramp} = scale(grid);
  const key = (kind, glyph, label) =>
    h("span", {class: "key"}, h("i", {class: `swatch ${kind}`}, glyph), label);
  return [
    h(
      "span",
      {class: "key"},
      title,
      h("span", {class: "end"}, ends[0]),
      h("i", {class: "swatch ramp", style: `--ramp:var(${ramp})`}),
      h("span", {class: "end"}, ends[1]),
    ),
    isStatistic(grid.metric)
      ? [key("fault", "✕", "NaN or Inf"), hasFindings && key("finding", "", "a finding begins")]
      : [key("fault", "✕", "fault"), key("unchecked", "", "unchecked")],
    h("span", {class: "hint"}, "Drag zooms · Shift-drag pans · arrow keys move"),
  ];
}

export function noStatisticsView() {
  return h("p", {class: "nothing"}, "This run has logged no activations and no gradients.");
}
