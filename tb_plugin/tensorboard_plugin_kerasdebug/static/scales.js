// From numbers to pixels and colours.

export const clamp = (number, low, high) => Math.min(Math.max(number, low), high);

export function linear([low, high], [start, stop]) {
  const scale = (number) => start + ((number - low) / (high - low)) * (stop - start);
  scale.invert = (pixel) => low + ((pixel - start) / (stop - start)) * (high - low);
  return scale;
}

/** Gives about `count` round whole numbers. */
export function ticks([low, high], count) {
  const rough = Math.max((high - low) / Math.max(count, 1), 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const found = [];
  for (let i = Math.ceil(low / gap); i * gap <= high && found.length <= count; i++)
    found.push(i * gap + 0);
  return found;
}

/** Moves a window into its bounds, and keeps it at least `least` wide. */
export function confine([low, high], [first, last], least) {
  const span = Math.min(Math.max(high - low, least), last - first);
  const start = clamp((low + high - span) / 2, first, last - span);
  return [start, start + span];
}

/** Scales a window around a point, which stays where it is. */
export function zoomed([low, high], point, factor) {
  return [point + (low - point) * factor, point + (high - point) * factor];
}

/** Gives the last place in a sorted array whose value is at most `number`, or -1. */
export function floorIndex(sorted, number) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= number) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** Reads a custom property of base.css, a list of #rrggbb, as a function from 0..1 to a pixel. */
export function ramp(property) {
  const text = getComputedStyle(document.documentElement).getPropertyValue(property);
  const stops = text
    .match(/#\w{6}/g)
    .map((hex) => [1, 3, 5].map((i) => parseInt(hex.slice(i, i + 2), 16)));
  return (share = 0) => {
    const place = clamp(share, 0, 1) * (stops.length - 1);
    const [from, to] = [stops[Math.floor(place)], stops[Math.ceil(place)]];
    const [red, green, blue] = from.map((part, i) =>
      Math.round(part + (to[i] - part) * (place % 1)),
    );
    return ((255 << 24) | (blue << 16) | (green << 8) | red) >>> 0;
  };
}
