// The list of experiments, and the name of the run whose answer is shown.

import {show} from "../dom.js";
import {isStatistic} from "../metrics.js";
import {state, unsetView, update} from "../state.js";
import {runNameView, runsView} from "../views/runs.js";

export class RunsPanel {
  #parts;
  #chosen = null;
  #handlers = {
    onChoose: (run) => this.#choose(run),
    onTick: (run, wanted) => this.#tick(run, wanted),
  };

  constructor(parts) {
    this.#parts = parts;
  }

  draw(chosen) {
    const {experiments, run, ticked} = chosen;
    const [parts, handlers] = [this.#parts, this.#handlers];
    const isNew = run.experiment !== this.#chosen?.run.experiment;
    this.#chosen = chosen;
    show(parts.runs, [experiments, run, ...ticked], () => runsView(chosen, handlers));
    show(parts["run-name"], [experiments, run], () => runNameView(chosen, handlers));
    if (isNew) parts.runs.querySelector("li.chosen")?.scrollIntoView({block: "nearest"});
  }

  /** Shows a run as it would open. A zoom, a filter or a statistic could hide its fault. */
  #choose(run) {
    const metric = isStatistic(state.metric) ? null : state.metric;
    update({...unsetView(), run: run.name, metric, also: this.#tickedBut(run), toggled: new Set()});
  }

  #tick(run, wanted) {
    const also = [...this.#tickedBut(run), ...(wanted ? [run.name] : [])];
    update({run: this.#chosen.run.name, also});
  }

  #tickedBut(run) {
    const others = this.#chosen.ticked.filter((each) => each !== run && each !== this.#chosen.run);
    return others.map(({name}) => name);
  }
}
