// Which layers show, and which of them share a row.

// With more rows than this, a part of the step starts folded, so that the layers keep their room.
const MOST_OF_A_PART = 16;

/** Whether a row is the loss, a metric, an update or a state. Statistics have no `part`. */
export const isStepRow = ({part}) => part !== undefined && part !== "layer";

/** Only layers and the loss have gradients. */
export const hasPhases = (row) => !isStepRow(row) || row.part === "loss";

/** The number of rows of each part. */
export function countParts(rows) {
  const numbers = {};
  for (const {part} of rows) numbers[part] = (numbers[part] ?? 0) + 1;
  return numbers;
}

export function matcher({filter, faultsOnly}, answer) {
  const text = filter.trim().toLowerCase();
  const faulty = new Set([...answer.faults.map(({name}) => name), ...(answer.nonfinite ?? [])]);
  return ({name}) => name.toLowerCase().includes(text) && (!faultsOnly || faulty.has(name));
}

/**
 * Gives the rows of a heat map. Each has a `name`, `members`, which are places in `layers`, and the
 * `group` that its button folds or unfolds, if it has one. A group of layers is folded from `depth`
 * on, and a large part of the step always, unless it is among the `toggled`, which do the opposite.
 */
export function foldRows(layers, matches, {depth, toggled}) {
  const nested = layers.filter((layer) => !isStepRow(layer));
  const groups = new Set(nested.flatMap(({name}) => prefixes(name).slice(0, -1)));
  const isFolded = (name, level) => groups.has(name) && level + 1 >= depth !== toggled.has(name);
  const sizes = countParts(layers.filter(matches));
  const folding = (layer) => {
    if (isStepRow(layer)) {
      const group = sizes[layer.part] > MOST_OF_A_PART ? `${layer.part}:*` : null;
      return {group, folded: group !== null && !toggled.has(group)};
    }
    const around = prefixes(layer.name).find(isFolded);
    const group = around ?? (groups.has(layer.name) ? layer.name : null);
    return {group, folded: around !== undefined};
  };
  const rows = new Map();
  layers.forEach((layer, place) => {
    if (!matches(layer)) return;
    const {group, folded} = folding(layer);
    const name = folded ? group : layer.name;
    const row = rows.get(name) ?? {name, folded, group, members: []};
    row.members.push(place);
    rows.set(name, row);
  });
  return [...rows.values()];
}

function prefixes(name) {
  const parts = name.split("/");
  return parts.map((_, level) => parts.slice(0, level + 1).join("/"));
}
