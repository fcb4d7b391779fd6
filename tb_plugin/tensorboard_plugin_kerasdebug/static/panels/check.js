// One check of a timeline: its note, its table, the chosen layer and the download.

import {Resource, address, request} from "../api.js";
import {h, show} from "../dom.js";
import {matcher} from "../rows.js";
import {schedule, state, update} from "../state.js";
import {noteView} from "../views/answer.js";
import {checkTable} from "../views/check_table.js";
import {downloadView, selectionView} from "../views/download.js";
import {historyView, layerHeader} from "../views/layer.js";
import {revealSelected} from "../views/table.js";
import {valuesView} from "../views/values.js";

const ROUTES = ["check", "history", "values", "selection"];

export class CheckPanels {
  #parts;
  #handlers;
  #chosen = null;
  #data = Object.fromEntries(ROUTES.map((route) => [route, new Resource(schedule)]));

  constructor(parts, handlers) {
    this.#parts = parts;
    this.#handlers = {...handlers, onReproduce: () => this.#downloadReproducer()};
  }

  get resources() {
    return Object.values(this.#data);
  }

  get steps() {
    return this.#data.history.data?.steps;
  }

  /** Asks for the chosen check, and gives the step and the layer that it settles. */
  follow({source, asked, layer, phase}) {
    const answer = this.#data.check.follow("check", {...source, step: asked});
    const check = answer?.query.run === source.run ? answer : null;
    const step = check?.query.step === asked ? check.step : asked;
    return {check, step, layer: layer ?? mostTelling(check, phase)};
  }

  draw(chosen) {
    this.#chosen = chosen;
    const {run, track, check, layer, phase} = chosen;
    const parts = this.#parts;
    const times = run.summary?.times;
    show(parts["check-note"], [check], () => check && noteView(check));
    const options = {phase, layer, times, sort: state.sort, matches: matcher(state, track.answer)};
    const inputs = [check, layer, phase, times, state.sort, state.filter, state.faultsOnly];
    if (show(parts.table, inputs, () => check && checkTable(check, options, this.#handlers)))
      revealSelected(parts.table, `${track.name}\n${layer}`);
    if (layer !== null) this.#drawLayer(chosen, times);
    this.#drawDownload(chosen);
  }

  #drawLayer({source, check, step, asked, layer, phase}, times) {
    const [parts, handlers] = [this.#parts, this.#handlers];
    const width = parts.layer.clientWidth;
    const history = this.#data.history.follow("history", {...source, layer, phase});
    const values = this.#data.values.follow("values", {
      ...source,
      step: asked,
      layer,
      phase,
      channel: state.channel,
    });
    const ours = (data) => data?.query.layer === layer && data.query.run === source.run;
    show(
      parts.layer,
      [check, layer, phase, times],
      () => check && layerHeader(check, layer, phase, times, handlers),
    );
    show(
      parts.history,
      [history, step, width],
      () => history && historyView(history, step, width, handlers),
    );
    show(
      parts.values,
      [values, width, state.dark],
      () => values && valuesView(values, width, {onChannel: (channel) => update({channel})}),
    );
    parts.history.classList.toggle("stale", !ours(history));
    parts.values.classList.toggle("stale", !ours(values) || values.query.step !== asked);
  }

  #drawDownload({source, step, asked}) {
    const parts = this.#parts;
    const index = state.intermediateIndex ?? "0-9";
    show(parts.download, [], () =>
      downloadView({
        onIndex: (text) => update({intermediateIndex: text, downloadError: ""}),
        onDownload: (format) => this.#download(format),
      }),
    );
    const input = parts.download.querySelector("input");
    if (input.value !== index) input.value = index;
    const wanted = state.intermediateIndex !== null || state.downloaded;
    const selection =
      wanted && this.#data.selection.follow("selection", {...source, step: asked, index});
    input.setAttribute("aria-invalid", String(Boolean(selection?.error)));
    const error = state.downloadError;
    show(parts.selection, [selection, step, error], () =>
      selectionView(error ? {error} : selection, step),
    );
  }

  async #download(format) {
    const {track, step} = this.#chosen;
    const query = {run: track.name, step, index: state.intermediateIndex ?? "0-9"};
    // A bad selection must not become a file, and a download that fails would say nothing.
    const {error} = await ask("selection", query);
    update({downloaded: !error, downloadError: error ?? ""});
    if (!error) h("a", {href: address("export", {...query, format}), download: true}).click();
  }

  async #downloadReproducer() {
    const query = {run: this.#chosen.track.name, step: this.#chosen.step};
    const answer = await ask("reproducer", query);
    if (!answer.error)
      h("a", {href: address("export", {...query, format: "py"}), download: true}).click();
    return answer;
  }
}

/** Asks the server about a download. A failure comes as the answer's `error`. */
function ask(route, query) {
  return request(address(route, query)).catch(({message}) => ({
    error: `The download failed. ${message}`,
  }));
}

/** The layer that does the most harm, or else the one nearest its limit. */
function mostTelling(check, phase) {
  const weighed = check?.layers.some((layer) => layer[phase]?.harm > 0);
  const score = (layer) => layer[phase]?.[weighed ? "harm" : "ratio"] || 0;
  return (
    check?.layers.reduce((a, b) => (score(b) > score(a) ? b : a), check.layers[0])?.name ?? null
  );
}
