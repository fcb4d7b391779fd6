// The top of the page: the answer, what could not be read, or how to begin.

import {h} from "../dom.js";
import {count, countRows, whole} from "../format.js";

const LISTED = 6;
const USAGE = `import kerasdebug as kd

model.fit(x, y, callbacks=[kd.DiffCallback("logs"), kd.SummaryCallback("logs")])`;

export function statusIcon(status) {
  const glyph = {fault: "✕", agrees: "✓", unchecked: "?"}[status];
  return h("span", {class: `status ${status}`, role: "img", "aria-label": status}, glyph);
}

export function sentence({culprit, statement}) {
  return [culprit !== null && [h("code", {}, culprit), " "], statement];
}

export function answerView(timeline, {onSelect}) {
  const {answer} = timeline;
  const culprit = answer.faults.find(({name}) => name === answer.culprit);
  const jump = ({name, step, phase}, ...text) =>
    h(
      "button",
      {class: "link", onclick: () => onSelect({layer: name, phase, ...(step >= 0 && {step})})},
      text,
    );
  const others = answer.faults.filter((fault) => fault !== culprit);
  const stepRows = countRows(answer.checked_step_rows);
  const phaseOf = ({phase}) => (phase === "backward" ? " (backward)" : "");
  return [
    h(
      "div",
      {class: "verdict"},
      statusIcon(answer.status),
      h(
        "div",
        {},
        h("h1", {id: "answer"}, sentence(answer)),
        answer.cause && h("p", {id: "cause"}, answer.cause),
        answer.source && h("p", {id: "source"}, h("code", {}, answer.source)),
        h(
          "p",
          {id: "coverage"},
          culprit && [
            jump(
              culprit,
              `At fault in ${whole(culprit.checks)} of ${count(timeline.checks, "check")}`,
            ),
            ". ",
          ],
          `${whole(answer.checked)} of ${count(timeline.layers, "layer")} checked, `,
          stepRows && `with ${stepRows}, `,
          `steps ${timeline.first} to ${timeline.last}.`,
        ),
        answer.not_compared.length > 0 &&
          h("p", {id: "not-compared"}, answer.not_compared.join(" ")),
        list("also-at-fault", "Also at fault", others, (fault) => [
          jump(fault, h("code", {}, fault.name)),
          `${phaseOf(fault)} from step ${fault.step}`,
        ]),
        list("unchecked", "Unchecked", answer.unchecked, (gap) => [
          jump(gap, h("code", {}, gap.name)),
          phaseOf(gap),
          gap.checks < timeline.checks && ` in ${count(gap.checks, "check")}`,
          gap.cause && h("span", {class: "why"}, `: ${gap.cause}`),
        ]),
      ),
    ),
    h("dl", {id: "sides"}, side("Target", timeline.target), side("Reference", timeline.reference)),
  ];
}

/** The answer of a run that has summaries but no checks. */
export function healthView({answer, layers, logged, first, last}) {
  return h(
    "div",
    {class: "verdict"},
    statusIcon(answer.status),
    h(
      "div",
      {},
      h("h1", {id: "answer"}, answer.statement),
      answer.cause && h("p", {id: "cause"}, answer.cause),
      h(
        "p",
        {id: "coverage"},
        `${count(layers, "layer")} logged at ${count(logged, "step")}, from ${first} to ${last}. `,
        "No target was compared: a DiffCallback does that.",
      ),
    ),
  );
}

/** How a check fell short of what was asked for. */
export function noteView({step, note}) {
  return note && h("p", {class: "note"}, h("b", {}, `Step ${step}: `), note);
}

/** A line of names, which opens to say more about each. */
function list(id, title, items, describe) {
  if (!items.length) return null;
  const names = [...new Set(items.map(({name}) => name))];
  const more = names.length > LISTED ? ` and ${whole(names.length - LISTED)} more` : "";
  return h(
    "details",
    {id, class: "listing", "data-keep": true},
    h("summary", {}, h("b", {}, `${title}: `), names.slice(0, LISTED).join(", "), more),
    h(
      "ul",
      {id: `${id}-list`, "data-keep": true},
      items.map((item) => h("li", {}, describe(item))),
    ),
  );
}

function side(title, {words, detail, hardware, versions}) {
  const facts = [hardware, ...versions.map((pair) => pair.join("\u00a0"))].filter(Boolean);
  return [
    h("dt", {}, title),
    h("dd", {}, h("code", {}, words), detail && ` (${detail})`, h("small", {}, facts.join(" · "))),
  ];
}

export function problemsView(messages) {
  if (!messages.length) return null;
  return h(
    "ul",
    {class: "note", role: "alert"},
    messages.map((message) => h("li", {}, message)),
  );
}

export function emptyView(loading) {
  if (loading) return h("p", {class: "empty"}, "Reading the logs…");
  return h(
    "div",
    {id: "empty", class: "empty"},
    h("h1", {}, "No logs yet"),
    h("p", {}, "Add either callback, and give it the folder that TensorBoard reads:"),
    h("pre", {}, USAGE),
    h(
      "p",
      {},
      "This page then says which layer went wrong, from which step, and why. It updates by itself.",
    ),
  );
}
