// A layer's line, and the layers on either side of it with their verdicts.

import {h} from "../dom.js";
import * as format from "../format.js";
import {badge} from "./table.js";

const SHOWN = 6;

export function neighboursView(check, layer, phase, {onSelect}) {
  if (!layer.line) return null;
  const button = (id, {index, name, [phase]: metrics}) =>
    h(
      "button",
      {id: `${id}-${index}`, title: name, onclick: () => onSelect({layer: name})},
      h("span", {class: "name"}, h("bdi", {}, `${index} ${name}`)),
      metrics && badge(metrics.verdict),
    );
  const atFault = (each) => format.isFault(format.VERDICTS.indexOf(each[phase]?.verdict));
  const side = (id, label, layers) => {
    const shown = layers.length > SHOWN ? layers.sort((a, b) => atFault(b) - atFault(a)) : layers;
    const more = layers.length > SHOWN && h("small", {}, `and ${layers.length - SHOWN} more`);
    const buttons = shown.slice(0, SHOWN).map((each) => button(id, each));
    return layers.length > 0 && [h("dt", {}, label), h("dd", {id}, buttons, more)];
  };
  const before = check.layers.filter((each) => layer.inputs.includes(each.name));
  const after = check.layers.filter((each) => each.inputs.includes(layer.name));
  return [
    h("code", {id: "layer-line"}, layer.line),
    h("dl", {class: "neighbours"}, side("fed-by", "Fed by", before), side("feeds", "Feeds", after)),
  ];
}
