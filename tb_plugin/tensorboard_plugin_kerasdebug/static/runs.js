// Joins timelines and summaries into runs, and works out what the page shows of them.

import {count} from "./format.js";
import {ERRORS, isStatistic, metricOf} from "./metrics.js";

const SHOWN_AT_FIRST = 3;
// Most health rules need a sign to last this long.
const ENOUGH_STEPS = 100;

/** A run has a `timeline`, a `summary` or both. Several targets share one summary. */
export function joinRuns(timelines, summaries) {
  const judged = summaries.map((summary) => ({...summary, answer: healthOf(summary)}));
  const checked = timelines.map((timeline) =>
    run(timeline, judged.find((summary) => summary.timelines.includes(timeline.name)) ?? null),
  );
  const alone = judged.filter((summary) => !checked.some((each) => each.summary === summary));
  return [...checked, ...alone.map((summary) => run(null, summary))];
}

function run(timeline, summary) {
  const findings = summary?.findings ?? [];
  const byHealth = !timeline || (findings.length > 0 && timeline.answer.status !== "fault");
  const {answer} = byHealth ? summary : timeline;
  return {name: (timeline ?? summary).name, timeline, summary, findings, answer, byHealth};
}

/** The findings, in the form of a timeline's answer. */
function healthOf({findings, first, last, logged}) {
  const faults = findings
    .filter(({layer}) => layer !== null)
    .map(({layer, step}) => ({name: layer, step}));
  const answer = {culprit: null, cause: "", faults, step: findings[0]?.step ?? last};
  if (findings.length) {
    const statement = `${count(findings.length, "finding")}, from step ${answer.step}`;
    return {...answer, status: "fault", statement};
  }
  const statement = `No findings in ${count(logged, "logged step")}`;
  if (last - first >= ENOUGH_STEPS) return {...answer, status: "agrees", statement};
  const cause = `Most health rules need to watch for ${ENOUGH_STEPS} steps.`;
  return {...answer, status: "unchecked", statement, cause};
}

export function faultsFirst(runs) {
  const rank = ({answer}) => ["fault", "unchecked", "agrees"].indexOf(answer.status);
  return [...runs].sort((a, b) => rank(a) - rank(b));
}

/** The newest run of each target, and of the summaries, in each log directory. */
function newest(runs) {
  const family = (name) => name.replace(/\.\d+$/, "");
  const number = (name) => Number(name.match(/\.(\d+)$/)?.[1] ?? 1);
  const isOutdated = ({name, timeline}) =>
    timeline
      ? timeline.superseded
      : runs.some(
          ({summary}) =>
            summary && family(summary.name) === family(name) && number(summary.name) > number(name),
        );
  const latest = new Map(runs.filter((x) => !isOutdated(x)).map((x) => [family(x.name), x]));
  return faultsFirst(latest.size ? latest.values() : runs);
}

/** The timeline or the summary from which a run shows a metric, if it has one. */
export const trackOf = (run, metric) => (isStatistic(metric) ? run.summary : run.timeline);

export const metricsOf = ({timeline, summary}) => [
  ...(timeline ? ERRORS : []),
  ...(summary?.measures ?? []),
];

export const isNamed = ({name, summary}, wanted) => name === wanted || summary?.name === wanted;

export function choose(runs, state) {
  const defaults = newest(runs).slice(0, SHOWN_AT_FIRST);
  const run = runs.find((each) => isNamed(each, state.run)) ?? defaults[0];
  const names = state.shown ?? new Set(defaults.map(({name}) => name));
  const shown = faultsFirst(runs.filter((each) => each === run || names.has(each.name)));
  const metric = chooseMetric(run, state);
  const track = trackOf(run, metric);
  // The other view's fault is still the place to look, unless this one has its own.
  const answer = track.answer.status === "fault" ? track.answer : run.answer;
  const culprit = run.timeline?.answer.faults.find(({name}) => name === answer.culprit);
  const hasBackward = shown.some(({timeline}) => timeline?.backward);
  return {
    ...{run, shown, metric, track, hasBackward},
    phase: hasBackward ? (state.phase ?? culprit?.phase ?? "forward") : "forward",
    source: {run: track.name, revision: track.revision},
    asked: state.step ?? answer.step,
    layer: state.layer ?? answer.culprit ?? answer.faults[0]?.name ?? null,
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
