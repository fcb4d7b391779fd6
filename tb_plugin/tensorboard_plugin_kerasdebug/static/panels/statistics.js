// One logged step of the summaries: its table, and the chosen layer.

import {Resource} from "../api.js";
import {show} from "../dom.js";
import {matcher} from "../rows.js";
import {schedule, state} from "../state.js";
import {statisticsCharts, statisticsHeader, statisticsTable} from "../views/statistics.js";
import {revealSelected} from "../views/table.js";

export class StatisticsPanels {
  #parts;
  #handlers;
  #column = new Resource(schedule);
  #history = new Resource(schedule);

  constructor(parts, handlers) {
    this.#parts = parts;
    this.#handlers = handlers;
  }

  get resources() {
    return [this.#column, this.#history];
  }

  get steps() {
    return this.#history.data?.steps;
  }

  /** Asks for the chosen step, and gives the step and the layer that it settles. */
  follow({source, asked, layer}) {
    const answer = this.#column.follow("statistics", {...source, step: asked});
    const column = answer?.query.run === source.run ? answer : null;
    const step = column?.query.step === asked ? column.step : asked;
    return {column, step, layer: layer ?? column?.layers[0]?.name ?? null};
  }

  draw({track, source, column, step, layer}) {
    const [parts, handlers] = [this.#parts, this.#handlers];
    const {times} = track;
    for (const id of ["check-note", "values"]) show(parts[id], [], () => null);
    const options = {layer, times, sort: state.sort, matches: matcher(state, track.answer)};
    const inputs = [column, layer, times, state.sort, state.filter, state.faultsOnly];
    if (show(parts.table, inputs, () => column && statisticsTable(column, options, handlers)))
      revealSelected(parts.table, `${track.name}\n${layer}`);
    if (layer === null) return;

    const width = parts.layer.clientWidth;
    const history = this.#history.follow("statistics_history", {...source, layer});
    show(
      parts.layer,
      [column, layer, times],
      () => column && statisticsHeader(column, layer, times, handlers),
    );
    show(
      parts.history,
      [history, step, width],
      () => history && statisticsCharts(history, step, width, handlers),
    );
    const isOurs = history?.query.layer === layer && history.query.run === source.run;
    parts.history.classList.toggle("stale", !isOurs);
  }
}
