// Each layer's time in a trace. A layer that no operation names gets a dash, never a zero.

import {h} from "../dom.js";
import {seconds} from "../format.js";

const PHASES = [
  ["Forward", "forward"],
  ["Backward", "backward"],
];

function byName(times) {
  const rows = (times?.layers ?? []).map(([name, forward, backward, within]) => [
    name,
    {forward, backward, within},
  ]);
  return new Map(rows);
}

export const timedLayers = (times) => [...byName(times).keys()];

export function timeColumns(times) {
  const found = byName(times);
  if (!found.size) return [];
  const most = Math.max(...[...found.values()].flatMap((x) => [x.forward, x.backward]));
  return PHASES.map(([title, phase]) => ({
    title,
    kind: "time",
    help: `The time of this layer's own ${phase} operations in one step`,
    rank: ({name}) => found.get(name)?.[phase] ?? NaN,
    cell({name}) {
      const {[phase]: time, within} = found.get(name) ?? {};
      if (within != null) return h("small", {title: `Counted with ${within}`}, "see above");
      return h("span", {class: "timed", style: `--share:${(time ?? 0) / most}`}, seconds(time));
    },
  }));
}

export function timesNote(times) {
  if (!times) return null;
  const steps = `steps ${times.first_step} to ${times.last_step}`;
  if (times.note) return h("p", {id: "times", class: "note"}, `Trace of ${steps}: ${times.note}`);
  return h(
    "p",
    {id: "times", class: "facts"},
    `Forward and backward are the time per step on the ${times.device}, in ${steps}.`,
    times.other > 0 &&
      ` The optimizer, the loss and plain operations take ${seconds(times.other)}.`,
    times.unnamed > 0 && ` The compiler left no name on ${seconds(times.unnamed)}.`,
  );
}

/** One layer's time, as a sentence. */
export function timeFacts(times, name) {
  const time = byName(times).get(name);
  if (!time) return null;
  const parts = PHASES.filter(([, phase]) => time[phase] !== null).map(
    ([, phase]) => `${seconds(time[phase])} ${phase}`,
  );
  const text = time.within === null ? parts.join(", ") : `counted with ${time.within}`;
  return h("p", {id: "layer-time", class: "facts"}, `Time per step: ${text}.`);
}
