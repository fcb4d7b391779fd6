// Every row of the chosen check.

import {h} from "../dom.js";
import * as format from "../format.js";
import {countParts, isStepRow} from "../rows.js";
import {clamp} from "../scales.js";
import {NAME_COLUMN, badge, meter, shownOf, tableView} from "./table.js";
import {timeColumns, timesNote} from "./times.js";

const RANKED = 3;

const errorColumn = (title, key, help) => ({
  title,
  help,
  kind: "number",
  cell: (layer) => format.error(layer[key]),
  rank: (layer) => layer[key],
});
const HARM = errorColumn("Harm", "harm", "The error that this layer alone causes in the outputs");

export function checkTable(check, options, handlers) {
  const {phase, times, matches} = options;
  const rows = [...check.layers, ...check.step_rows]
    .filter((row) => row[phase])
    .map(({index, name, kind, part, [phase]: metrics}) => ({index, name, kind, part, ...metrics}));
  const shown = rows.filter(matches);
  const stepRows = shown.filter(isStepRow);
  const hasStep = check.step_rows.length > 0;
  const byHarm = rows.filter(({harm}) => harm >= 0).sort((a, b) => b.harm - a.harm || 0);
  const timed = timeColumns(times);
  const columns = [
    {title: "#", kind: "index", cell: ({index}) => index},
    hasStep ? {...NAME_COLUMN, title: "Name"} : NAME_COLUMN,
    !timed.length && {title: "Kind", kind: "text kind", cell: ({kind}) => kind},
    {title: "Verdict", kind: "text badges", cell: ({verdict}) => badge(verdict)},
    errorColumn("Own error", "own_error"),
    errorColumn("Carried", "carried_error"),
    byHarm.length > 0 && HARM,
    {title: "Of its limit", kind: "metered", cell: limitCell, rank: ({ratio}) => ratio},
    ...timed,
  ].filter(Boolean);
  const {verdict, carried_error: error, cause} = check.output;
  return [
    h(
      "div",
      {class: "heading"},
      h("h2", {}, `${hasStep ? "Results" : "Layers"} at step ${check.step}`),
      h(
        "small",
        {},
        shownOf(shown.length - stepRows.length, check.layers.length),
        `, ${phase}`,
        stepRows.length > 0 && `, with ${format.countRows(countParts(stepRows))}`,
      ),
      h(
        "small",
        {class: "aside", title: cause || null},
        `Output error ${format.error(error)} `,
        badge(verdict),
      ),
    ),
    byHarm.length > 0 && harmLine(byHarm.slice(0, RANKED), handlers),
    timesNote(times),
    tableView(columns, rows, options, handlers),
  ];
}

function limitCell({ratio, verdict}) {
  const share = verdict === "ok" ? clamp(ratio || 0, 0, 1) : verdict === "unchecked" ? 0 : 1;
  return [format.ratio(ratio), meter(share, verdict)];
}

function harmLine(layers, {onSelect}) {
  const item = ({name, harm}, place) => [
    place > 0 && ", ",
    h("button", {class: "link", onclick: () => onSelect({layer: name})}, name),
    ` (${format.error(harm)})`,
  ];
  return h("p", {id: "harm", class: "facts"}, "Most harm to the outputs: ", layers.map(item), ".");
}
