// Joins timelines and summaries into runs, and works out what the page shows of them.

import {isAmong, runsNamed, runsOf} from "./experiments.js";
import {count} from "./format.js";
import {ERRORS, isStatistic, metricOf} from "./metrics.js";

// Most health rules need a sign to last this long.
const ENOUGH_STEPS = 100;

/** A run has a `timeline`, a `summary` or both. Several targets share one summary. */
export function joinRuns(timelines, summaries) {
  const judged = summaries.map((summary) => ({...summary, answer: healthOf(summary)}));
  const checked = timelines.map((timeline) =>
    run(
      {...timeline, answer: cautious(timeline.answer)},
      judged.find((summary) => summary.timelines.includes(timeline.name)) ?? null,
    ),
  );
  const alone = judged.filter((summary) => !checked.some((each) => each.summary === summary));
  return [...checked, ...alone.map((summary) => run(null, summary))];
}

/** An agreement has a cause only if some checks compared nothing, and then it is not green. */
function cautious(answer) {
  return answer.status === "agrees" && answer.cause ? {...answer, status: "unchecked"} : answer;
}

function run(timeline, summary) {
  const findings = summary?.findings ?? [];
  const byHealth = !timeline || (findings.length > 0 && timeline.answer.status !== "fault");
  const {answer} = byHealth ? summary : timeline;
  const {name, experiment} = timeline ?? summary;
  const times = [timeline, summary].flatMap((track) => track?.written ?? []);
  const [began, ended] = [Math.min(...times), Math.max(...times)];
  return {name, experiment, began, ended, timeline, summary, findings, answer, byHealth};
}

/** The findings, in the form of a timeline's answer. */
function healthOf({findings, first, last, logged, nonfinite_layers: nonfinite}) {
  const faults = findings
    .filter(({layer}) => layer !== null)
    .map(({layer, step}) => ({name: layer, step}));
  const answer = {culprit: null, cause: "", faults, nonfinite, step: findings[0]?.step ?? last};
  if (findings.length) {
    const statement = `${count(findings.length, "finding")}, from step ${answer.step}`;
    return {...answer, status: "fault", statement};
  }
  const statement = `No findings in ${count(logged, "logged step")}`;
  if (last - first >= ENOUGH_STEPS) return {...answer, status: "agrees", statement};
  const cause = `Most health rules need to watch for ${ENOUGH_STEPS} steps.`;
  return {...answer, status: "unchecked", statement, cause};
}

/** The timeline or the summary from which a run shows a metric, if it has one. */
export const trackOf = (run, metric) => (isStatistic(metric) ? run.summary : run.timeline);

export const metricsOf = ({timeline, summary}) => [
  ...(timeline ? ERRORS : []),
  ...(summary?.measures ?? []),
];

/**
 * Settles what the page shows. `withLayer` names the timelines and summaries that have the layer in
 * `state`, or is null while that is unknown. What the state names in vain is among the `missing`.
 */
export function choose(experiments, state, withLayer) {
  const all = experiments.flatMap(runsOf);
  const named = state.run === null ? all : runsNamed(experiments, state.run);
  const candidates = named.length ? named : all;
  const hasLayer = (run) => withLayer === null || isAmong(run, withLayer);
  const run = candidates.find(hasLayer) ?? candidates[0];
  const ticked = state.also.flatMap((name) => runsNamed(experiments, name).slice(0, 1));
  const shown = [...new Set(ticked.includes(run) ? ticked : [run, ...ticked])];
  const metric = chooseMetric(run, state);
  const track = trackOf(run, metric);
  // The other view's fault is still the place to look, unless this one has its own.
  const answer = track.answer.status === "fault" ? track.answer : run.answer;
  const culprit = run.timeline?.answer.faults.find(({name}) => name === answer.culprit);
  const hasBackward = Boolean(run.timeline?.backward);
  return {
    ...{experiments, run, shown, ticked, metric, track, hasBackward},
    phase: hasBackward ? (state.phase ?? culprit?.phase ?? "forward") : "forward",
    source: {run: track.name, revision: track.revision},
    asked: state.step ?? answer.step,
    layer: (hasLayer(run) ? state.layer : null) ?? answer.culprit ?? answer.faults[0]?.name ?? null,
    missing: [
      !named.length && `There is no run “${state.run}”, so this shows another.`,
      !hasLayer(run) && `There is no such layer as “${state.layer}” in ${run.experiment}.`,
    ],
  };
}

function chooseMetric(run, state) {
  const followsFinding = run.byHealth && run.findings.length > 0;
  // A link that names a cell and no metric is to a check.
  const isToCheck = run.timeline && (state.step ?? state.layer) !== null;
  const preferred = followsFinding && !isToCheck && metricOf(run.findings[0]);
  const available = metricsOf(run);
  const wanted = [state.metric, preferred, "ratio", "activation", ...available];
  return wanted.find((metric) => available.includes(metric)) ?? "activation";
}
