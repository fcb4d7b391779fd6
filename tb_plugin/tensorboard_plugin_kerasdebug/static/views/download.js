// "Download tensor diff" and "Download reproducer", and what a download holds or lacks.

import {h} from "../dom.js";

export function downloadView({onIndex, onDownload}) {
  const button = (format, label, title, kind) =>
    h(
      "button",
      {id: `download-${format}`, class: kind, title, onclick: () => onDownload(format)},
      label,
    );
  return [
    button("json", "Download tensor diff", "Both sides' values as one JSON list", "primary"),
    h(
      "div",
      {class: "segments", role: "group", "aria-label": "Other formats"},
      button("zip", ".zip", "A text file for each row and side, for a diff tool"),
      button("npz", ".npz", "Arrays for NumPy"),
    ),
    h(
      "label",
      {},
      "of rows",
      h("input", {id: "index", spellcheck: "false", oninput: ({target}) => onIndex(target.value)}),
    ),
    h(
      "small",
      {},
      "as in ",
      h("code", {}, "0-3,9"),
      ", ",
      h("code", {}, "faults"),
      ", or ",
      h("code", {}, "-1"),
      " for all",
    ),
  ];
}

export function selectionView(selection, step) {
  if (!selection) return null;
  if (selection.error) return h("p", {class: "note error"}, selection.error);
  return [
    h("p", {class: "facts"}, `Values of ${selection.holds} at step ${step}.`),
    selection.notes.map((note) => h("p", {class: "note"}, note)),
  ];
}

/** `onReproduce` starts the download, and gives a note on it or an error. */
export function reproducerView({onReproduce}) {
  const said = h("span", {id: "reproducer-note", role: "status"});
  const onclick = async () => {
    const {note, error} = await onReproduce();
    said.className = error ? "note error" : "facts";
    said.textContent = error ?? note;
  };
  const title = "A script with only this layer, for a bug report";
  const attributes = {id: "download-reproducer", class: "primary", title, onclick};
  return h("p", {id: "reproducer"}, h("button", attributes, "Download reproducer"), said);
}
