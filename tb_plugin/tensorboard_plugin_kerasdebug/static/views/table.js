// A table of layers, whose number columns can be ranked.

import {h} from "../dom.js";
import * as format from "../format.js";

export function badge(verdict) {
  const faulty = format.isFault(format.VERDICTS.indexOf(verdict));
  return h("span", {class: `badge ${faulty ? "fault" : verdict}`}, verdict);
}

export function meter(share, kind) {
  return h("span", {class: `meter ${kind}`, style: `--share:${share}`});
}

export const NAME_COLUMN = {
  title: "Layer",
  kind: "text names",
  cell: ({name}, place) =>
    h("button", {id: `row-${place}`, class: "name", title: name}, h("bdi", {}, name)),
};

/**
 * A column has a `title`, a `kind` for its style, and a `cell` for each layer. One with a `rank`
 * puts the largest first when its title is the `sort`.
 */
export function tableView(columns, layers, {layer: chosen, sort, matches}, {onSelect, onSort}) {
  const rows = layers.map((layer, place) => ({layer, place})).filter(({layer}) => matches(layer));
  const rank = columns.find(({title}) => title === sort)?.rank;
  const key = ({layer}) => (rank(layer) >= 0 ? rank(layer) : -1);
  if (rank) rows.sort((a, b) => key(b) - key(a) || 0);
  const head = ({title, kind, help, rank}, place) =>
    h(
      "th",
      {class: kind, title: help, "aria-sort": rank && title === sort && "descending"},
      rank
        ? h(
            "button",
            {id: `sort-${place}`, onclick: () => onSort(title === sort ? null : title)},
            title,
          )
        : title,
    );
  const row = ({layer, place}) =>
    h(
      "tr",
      {
        class: layer.name === chosen && "chosen",
        title: layer.cause || null,
        onclick: () => onSelect({layer: layer.name}),
      },
      columns.map(({kind, cell}) => h("td", {class: kind}, cell(layer, place))),
    );
  return h(
    "div",
    {id: "scroller", "data-keep": true},
    h("table", {}, h("thead", {}, h("tr", {}, columns.map(head))), h("tbody", {}, rows.map(row))),
  );
}

/** "3 of 12 layers", or "12 layers" if all show. */
export function shownOf(shown, total) {
  return `${shown < total ? `${format.whole(shown)} of ` : ""}${format.count(total, "layer")}`;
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
