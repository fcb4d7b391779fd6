// Groups runs into experiments, which are log directories, and those into trainings.

const STATUSES = ["fault", "unchecked", "agrees"];

const tracks = ({timeline, summary}) => [timeline, summary].filter(Boolean);
const family = (name) => name.replace(/\.\d+$/, "");

/**
 * Gives the experiments, newest first. Each has a `name` and its `trainings`, newest first too. A
 * training has the time when it `began` and its `runs`: one for each target, faults first.
 */
export function groupRuns(runs) {
  const experiments = new Map();
  for (const run of [...runs].sort((a, b) => a.began - b.began)) {
    const trainings = experiments.get(run.experiment) ?? [];
    experiments.set(run.experiment, trainings);
    const same = trainings.findLast((training) => belongsTo(training.runs, run));
    if (same) same.runs.push(run);
    else trainings.push({began: run.began, runs: [run], superseded: isSuperseded(run)});
  }
  const rank = ({answer}) => STATUSES.indexOf(answer.status);
  for (const trainings of experiments.values()) {
    trainings.reverse().sort((a, b) => a.superseded - b.superseded);
    for (const {runs} of trainings) runs.sort((a, b) => rank(a) - rank(b));
  }
  return [...experiments]
    .map(([name, trainings]) => ({name, trainings}))
    .sort((a, b) => b.trainings[0].began - a.trainings[0].began);
}

export const runsOf = ({trainings}) => trainings.flatMap(({runs}) => runs);

/** The run that stands for an experiment: the worst target of its newest training. */
export const leadOf = ({trainings}) => trainings[0].runs[0];

const isSuperseded = ({timeline}) => Boolean(timeline?.superseded);

/** Nothing in a log names the training that wrote it, so this goes by the time. */
function belongsTo(runs, run) {
  // Devices are checked one after the other, so their first checks don't overlap.
  const isOneCheck = ({timeline}) => timeline?.checks === 1;
  const isWith = (other) => run.began <= other.ended || (isOneCheck(run) && isOneCheck(other));
  const isRepeated = (a) => tracks(run).some((b) => a !== b && family(a.name) === family(b.name));
  const replaces = (other) =>
    isSuperseded(other) !== isSuperseded(run) || tracks(other).some(isRepeated);
  return runs.some(isWith) && !runs.some(replaces);
}

/** The runs that a link's name stands for, best first: one run, or else an experiment's. */
export function runsNamed(experiments, wanted) {
  const runs = experiments.flatMap(runsOf);
  const tests = [
    (run) => tracks(run).some(({name}) => name === wanted),
    (run) => run.experiment === wanted,
    (run) => run.experiment.endsWith(`/${wanted}`),
  ];
  return tests.map((test) => runs.filter(test)).find((found) => found.length) ?? [];
}

/** Whether any of these names is the run's timeline or its summaries. */
export const isAmong = (run, names) => tracks(run).some(({name}) => names.includes(name));

/** What tells a run from the others of its training. */
export function targetOf({timeline, name}) {
  if (!timeline) return family(name.split("/").at(-1));
  const {words, detail} = timeline.target;
  return detail ? `${words} (${detail})` : words;
}

/** "demo · jax+cpu+xla+float32", with the place of an earlier training. */
export function titleOf(experiments, run) {
  const {trainings} = experiments.find(({name}) => name === run.experiment);
  const place = trainings.findIndex(({runs}) => runs.includes(run));
  const which = place > 0 && `training ${trainings.length - place} of ${trainings.length}`;
  return [run.experiment, which, targetOf(run)].filter(Boolean).join(" · ");
}
