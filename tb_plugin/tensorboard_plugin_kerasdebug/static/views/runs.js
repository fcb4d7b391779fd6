// Every run and target: one is chosen, and any may be drawn beside it.

import {h} from "../dom.js";
import {sentence, statusIcon} from "./answer.js";

export function runsView(runs, chosen, shown, {onChoose, onShow}) {
  if (runs.length < 2) return null;
  const item = (run, place) => {
    const {name, answer} = run;
    return h(
      "li",
      {class: run === chosen && "chosen"},
      h("input", {
        id: `show-run-${place}`,
        type: "checkbox",
        checked: shown.has(name),
        disabled: run === chosen,
        title: "Draw its map",
        "aria-label": `Draw ${name}`,
        onchange: ({target}) => onShow(name, target.checked),
      }),
      h(
        "button",
        {
          id: `run-${place}`,
          title: name,
          "aria-pressed": String(run === chosen),
          onclick: () => onChoose(name),
        },
        h("span", {class: "name"}, h("bdi", {}, name)),
        h("small", {}, statusIcon(answer.status), sentence(answer)),
      ),
    );
  };
  return h(
    "ul",
    {id: "run-list", "data-keep": true, "aria-label": "Runs and targets"},
    runs.map(item),
  );
}
