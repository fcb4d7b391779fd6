// The heat maps of the shown runs, on one step axis, with their controls and their legend.

import {Resource, address, request} from "../api.js";
import {show} from "../dom.js";
import {titleOf} from "../experiments.js";
import {isWorse} from "../format.js";
import {isStatistic} from "../metrics.js";
import {metricsOf, trackOf} from "../runs.js";
import {confine, floorIndex} from "../scales.js";
import {schedule, state, update} from "../state.js";
import {controlsView, legendView, noStatisticsView} from "../views/controls.js";
import {HeatMap} from "../views/heatmap.js";

export class MapsPanel {
  #parts;
  #handlers;
  #chosen = null;
  #maps = new Map();

  constructor(parts, handlers) {
    this.#parts = parts;
    this.#handlers = handlers;
  }

  get resources() {
    return [...this.#maps.values()].map((map) => map.grid);
  }

  draw(chosen) {
    if (chosen.run.name !== this.#chosen?.run.name && state.steps === null) this.#showAllRows();
    this.#chosen = chosen;
    const {experiments, run, shown, metric, phase, track, step, layer} = chosen;
    const parts = this.#parts;
    // Targets of one training share its summaries, which are drawn once.
    const owners = new Map(shown.map((each) => [trackOf(each, metric), each])).set(track, run);
    const tracks = [...owners.keys()].filter((each) => each?.checks);
    for (const name of this.#maps.keys())
      if (!tracks.some((each) => each.name === name)) this.#maps.delete(name);
    this.#drawControls(Math.max(...tracks.map((each) => each.nesting), 0));
    if (!track.checks) {
      this.#maps.clear();
      show(parts.maps, ["nothing"], noStatisticsView);
      show(parts.legend, [], () => null);
      return;
    }

    const extent = [
      Math.min(...tracks.map(({first}) => first)),
      Math.max(...tracks.map(({end}) => end)),
    ];
    const least = Math.min(...tracks.map(({first, end, checks}) => (4 * (end - first)) / checks));
    const steps = confine(state.steps ?? extent, extent, least);
    parts.maps.style.setProperty("--longest-name", Math.max(...tracks.map((t) => t.longest_name)));
    for (const {name} of tracks)
      if (!this.#maps.has(name)) this.#maps.set(name, this.#newMap(name));
    const elements = tracks.map(({name}) => this.#maps.get(name).view.element);
    show(parts.maps, elements, () => elements);

    const [low, high] = steps;
    const {filter, faultsOnly, depth, toggled, dark} = state;
    const legend = this.#maps.get(track.name).grid.data;
    for (const each of tracks) {
      const owner = owners.get(each);
      const map = Object.assign(this.#maps.get(each.name), {run: owner.name});
      const query = {run: each.name, revision: each.revision, metric};
      const {columns} = map.view;
      const grid = isStatistic(metric)
        ? map.grid.follow("statistics_grid", query)
        : map.grid.follow("grid", {...query, phase, low, high, columns, rows: "all"});
      map.view.update({
        ...{track: each, grid, steps, extent, least, filter, faultsOnly, depth, toggled, dark},
        // One legend serves them all.
        scaledBy: isStatistic(metric) && legend?.metric === grid?.metric ? legend : grid,
        stacked: tracks.length > 1,
        title: titleOf(experiments, owner),
        nans: owner.findings.filter((finding) => finding.is_nan),
        selected: each === track ? {step, layer} : null,
      });
    }
    const marked = isStatistic(metric) && track.answer.faults.length > 0;
    show(parts.legend, [legend, marked], () => legend && legendView(legend, marked));
  }

  #drawControls(nesting) {
    const {run, metric, phase, hasBackward} = this.#chosen;
    const available = metricsOf(run);
    const inputs = [phase, hasBackward, nesting, metric, available.join()];
    show(this.#parts.controls, [...inputs, state.faultsOnly, state.depth], () =>
      controlsView(
        {...state, metric, phase, hasBackward, nesting, available},
        {
          onChange: (changes) => this.#pin(changes),
          onZoom: (factor) => this.#maps.get(this.#chosen.track.name)?.view.zoom(factor),
          onReset: () => this.#resetZoom(),
        },
      ),
    );
    // Building the field anew would move its caret.
    const field = this.#parts.controls.querySelector("#filter");
    if (field.value !== state.filter) field.value = state.filter;
  }

  #newMap(name) {
    const {onSelect, onMoveStep} = this.#handlers;
    const run = () => this.#maps.get(name).run;
    const view = new HeatMap({
      onSelect: (layer, first, last) => this.#selectWorst(run(), layer, first, last),
      onLayer: (layer) => onSelect({run: run(), layer}),
      onMoveStep: (by) =>
        run() === this.#chosen.run.name ? onMoveStep(by) : onSelect({run: run(), layer: null}),
      onSteps: (steps) => this.#pin({steps}),
      onReset: () => this.#resetZoom(),
      onFold: (group) => {
        const toggled = new Set(state.toggled);
        if (!toggled.delete(group)) toggled.add(group);
        update({toggled});
      },
    });
    return {view, grid: new Resource(schedule)};
  }

  /** Chooses the worst of the checks that share a column. A null layer stands for the outputs. */
  async #selectWorst(run, layer, first, last) {
    const {metric, phase} = this.#chosen;
    const {onSelect} = this.#handlers;
    const cell = {run, layer: layer ?? (run === this.#chosen.run.name ? this.#chosen.layer : null)};
    if (first === last || isStatistic(metric)) return onSelect({...cell, step: first});
    try {
      const history = await request(
        address("history", {run, layer, phase: layer === null ? "output" : phase}),
      );
      const values = history[layer === null ? "carried_error" : metric];
      const at = (i) => [history.verdict[i], values[i]];
      let worst = Math.max(floorIndex(history.steps, first), 0);
      for (let i = worst; history.steps[i] <= last; i++) if (isWorse(at(i), at(worst))) worst = i;
      onSelect({...cell, step: history.steps[worst]});
    } catch (error) {
      update({failure: error.message});
    }
  }

  /** A change to the view holds on to its run, so that it never hides the fault of a newer one. */
  #pin(changes) {
    update({run: this.#chosen.run.name, ...changes});
  }

  #showAllRows() {
    for (const {view} of this.#maps.values()) view.showAllRows();
  }

  #resetZoom() {
    this.#showAllRows();
    update({steps: null});
  }
}
