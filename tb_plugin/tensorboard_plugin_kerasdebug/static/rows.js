// Which layers show, and which of them share a row.

export function matcher({filter, faultsOnly}, answer) {
  const text = filter.trim().toLowerCase();
  const faulty = new Set(answer.faults.map((fault) => fault.name));
  return ({name}) => name.toLowerCase().includes(text) && (!faultsOnly || faulty.has(name));
}

/**
 * Gives the rows of a heat map. Each has a `name` and `members`, which are places in `layers`.
 * A group is folded from `depth` on, unless it is among the `toggled`, which do the opposite.
 */
export function foldRows(layers, matches, {depth, toggled}) {
  const groups = new Set(layers.flatMap(({name}) => prefixes(name).slice(0, -1)));
  const isFolded = (name, level) => groups.has(name) && level + 1 >= depth !== toggled.has(name);
  const rows = new Map();
  layers.forEach((layer, place) => {
    if (!matches(layer)) return;
    const group = prefixes(layer.name).find(isFolded);
    const name = group ?? layer.name;
    const row = rows.get(name) ?? {
      name,
      folded: group !== undefined,
      group: groups.has(name),
      members: [],
    };
    row.members.push(place);
    rows.set(name, row);
  });
  return [...rows.values()];
}

function prefixes(name) {
  const parts = name.split("/");
  return parts.map((_, level) => parts.slice(0, level + 1).join("/"));
}
