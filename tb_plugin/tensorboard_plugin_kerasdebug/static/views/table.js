// Every layer at the chosen step.

import {h} from "../dom.js";
import * as format from "../format.js";
import {clamp} from "../scales.js";

const COLUMNS = ["#", "Layer", "Kind", "Verdict", "Own error", "Carried", "Of its limit"];

export function badge(verdict) {
  const faulty = format.isFault(format.VERDICTS.indexOf(verdict));
  return h("span", {class: `badge ${faulty ? "fault" : verdict}`}, verdict);
}

export function tableView(check, {phase, layer: chosen, matches}, {onSelect}) {
  const layers = check.layers.filter((layer) => layer[phase] && matches(layer));
  const row = ({index, name, kind, [phase]: metrics}) =>
    h(
      "tr",
      {
        class: name === chosen && "chosen",
        title: metrics.cause || null,
        onclick: () => onSelect({layer: name}),
      },
      h("td", {}, index),
      h(
        "td",
        {},
        h("button", {id: `row-${index}`, class: "name", title: name}, h("bdi", {}, name)),
      ),
      h("td", {}, kind),
      h("td", {}, badge(metrics.verdict)),
      h("td", {}, format.error(metrics.own_error)),
      h("td", {}, format.error(metrics.carried_error)),
      h("td", {}, format.ratio(metrics.ratio), meter(metrics)),
    );
  const hidden = layers.length < check.layers.length && `${format.whole(layers.length)} of `;
  const {verdict, carried_error: error, cause} = check.output;
  return [
    h(
      "div",
      {class: "heading"},
      h("h2", {}, `Layers at step ${check.step}`),
      h("small", {}, hidden, format.count(check.layers.length, "layer"), `, ${phase}`),
      h(
        "small",
        {class: "aside", title: cause || null},
        `Output error ${format.error(error)} `,
        badge(verdict),
      ),
    ),
    h(
      "div",
      {id: "scroller", "data-keep": true},
      h(
        "table",
        {},
        h(
          "thead",
          {},
          h(
            "tr",
            {},
            COLUMNS.map((title) => h("th", {}, title)),
          ),
        ),
        h("tbody", {}, layers.map(row)),
      ),
    ),
  ];
}

function meter({ratio, verdict}) {
  const share = verdict === "ok" ? clamp(ratio || 0, 0, 1) : verdict === "unchecked" ? 0 : 1;
  return h("span", {class: `meter ${verdict}`, style: `--share:${share}`});
}

/** Scrolls to the chosen row, once for each choice. */
export function revealSelected(card, choice) {
  const [scroller, row] = ["#scroller", "tr.chosen"].map((selector) =>
    card.querySelector(selector),
  );
  if (!row || card.dataset.choice === choice) return;
  card.dataset.choice = choice;
  const top = row.offsetTop - scroller.scrollTop;
  if (top < row.offsetHeight || top + row.offsetHeight > scroller.clientHeight) {
    scroller.scrollTop = row.offsetTop - scroller.clientHeight / 2;
  }
}
