// Every run and target: one is chosen, and any may be drawn beside it.

import {h} from "../dom.js";
import {sentence, statusIcon} from "./answer.js";

export function runsView(timelines, chosen, shown, {onChoose, onShow}) {
  if (timelines.length < 2) return null;
  const item = (timeline, place) => {
    const {name, answer} = timeline;
    return h(
      "li",
      {class: timeline === chosen && "chosen"},
      h("input", {
        id: `show-run-${place}`,
        type: "checkbox",
        checked: shown.has(name),
        disabled: timeline === chosen,
        title: "Draw its timeline",
        "aria-label": `Draw ${name}`,
        onchange: ({target}) => onShow(name, target.checked),
      }),
      h(
        "button",
        {
          id: `run-${place}`,
          title: name,
          "aria-pressed": String(timeline === chosen),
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
    timelines.map(item),
  );
}
