// Every experiment, and the trainings and targets of the chosen one.

import {h} from "../dom.js";
import {leadOf, runsOf, targetOf, titleOf} from "../experiments.js";
import {moment} from "../format.js";
import {sentence, statusIcon} from "./answer.js";

const newestTag = () => h("span", {class: "badge newest"}, "newest");

export function runsView({experiments, run: chosen, ticked}, {onChoose, onTick}) {
  const item = (id, run, isChosen, ...content) =>
    h(
      "li",
      {class: isChosen && "chosen"},
      h(
        "button",
        {id, title: run.name, "aria-pressed": String(isChosen), onclick: () => onChoose(run)},
        content,
      ),
      h("input", {
        id: `draw-${id}`,
        type: "checkbox",
        hidden: isChosen,
        checked: !isChosen && ticked.includes(run),
        title: "Also draw its map",
        "aria-label": `Also draw ${titleOf(experiments, run)}`,
        onchange: ({target}) => onTick(run, target.checked),
      }),
    );
  const card = (experiment, place) => {
    const run = leadOf(experiment);
    return item(
      `experiment-${place}`,
      run,
      experiment.name === chosen.experiment,
      h(
        "span",
        {class: "title"},
        statusIcon(run.answer.status),
        h("b", {class: "name"}, h("bdi", {}, experiment.name)),
        place === 0 && newestTag(),
      ),
      h("small", {}, sentence(run.answer)),
    );
  };
  const experiment = experiments.find(({name}) => name === chosen.experiment);
  const runs = runsOf(experiment);
  const target = (run) =>
    item(
      `run-${runs.indexOf(run)}`,
      run,
      run === chosen,
      statusIcon(run.answer.status),
      targetOf(run),
    );
  const {trainings} = experiment;
  const training = ({began, runs, superseded}, place) =>
    h(
      "div",
      {class: "training"},
      trainings.length > 1 && [
        h("small", {}, moment(began), superseded && ", superseded"),
        place === 0 && newestTag(),
      ],
      h("ul", {}, runs.map(target)),
    );
  return [
    experiments.length > 1 &&
      h("ul", {id: "experiments", "data-keep": true}, experiments.map(card)),
    runs.length > 1 && h("div", {id: "trainings", "data-keep": true}, trainings.map(training)),
  ];
}

/** Says whose answer follows, and leads from an earlier training to the newest. */
export function runNameView({experiments, run}, {onChoose}) {
  const experiment = experiments.find(({name}) => name === run.experiment);
  const isNewest = experiment.trainings[0].runs.includes(run);
  const onclick = () => onChoose(leadOf(experiment));
  return [
    h("b", {}, run.experiment),
    titleOf(experiments, run).slice(run.experiment.length),
    run.began > 0 && ` · began ${moment(run.began)}`,
    !isNewest && " · ",
    !isNewest && h("button", {id: "to-newest", class: "link", onclick}, "Show the newest"),
  ];
}
