// What the health rules and the search for a NaN have found.

import {h} from "../dom.js";
import {count} from "../format.js";
import {statusIcon} from "./answer.js";

const TITLES = {
  nan: "NaN or Inf",
  nan_input: "NaN in the input",
  nan_labels: "NaN in the labels",
  nan_weight: "NaN in a weight",
  nan_forward: "NaN in the forward pass",
  nan_loss: "NaN in the loss",
  nan_gradient: "NaN in a gradient",
  nan_update: "NaN from the updates",
  loss_scale: "Endless overflow",
  float16_range: "Near float16's limit",
};

/** Other kinds read well as they are, also those of a later release. */
export const findingTitle = (kind) =>
  Object.hasOwn(TITLES, kind) ? TITLES[kind] : kind.replaceAll("_", " ");

export function findingsView({timeline, summary, findings}, current, {onSelect}) {
  if (!summary) return null;
  if (!findings.length) {
    const {status, statement, cause} = summary.answer;
    return timeline && h("p", {class: "health"}, statusIcon(status), `${statement}. ${cause}`);
  }
  const item = (finding, place) =>
    h(
      "li",
      // Selecting the advice to copy it is no click.
      {class: finding === current && "chosen", onclick: () => isPlainClick() && onSelect(finding)},
      h(
        "button",
        {id: `finding-${place}`, "aria-pressed": String(finding === current)},
        h("b", {}, findingTitle(finding.kind)),
        finding.layer !== null && h("code", {}, finding.layer),
        h("small", {}, `from step ${finding.step}`),
      ),
      h("p", {class: "evidence"}, finding.evidence),
      finding.advice && h("p", {class: "advice"}, h("b", {}, "What to try: "), finding.advice),
    );
  return [
    timeline &&
      h("h2", {}, statusIcon("fault"), `${count(findings.length, "finding")} in training`),
    h("ul", {id: "finding-list", "data-keep": true}, findings.map(item)),
  ];
}

const isPlainClick = () => getSelection().isCollapsed || document.activeElement.matches("button");
