// Numbers and verdicts as text.

// A verdict's code is its place here, as in kerasdebug/events/format.py.
export const VERDICTS = ["ok", "unchecked", "precision", "wrong", "nonfinite"];
export const OK = 0;
export const UNCHECKED = 1;
export const NONFINITE = 4;

export const isFault = (code) => code > UNCHECKED && code < VERDICTS.length;

/** Orders cells from best to worst: by verdict, then by value. */
export function isWorse([code, value], [otherCode, otherValue]) {
  const [rank, otherRank] = [code, otherCode].map((each) => (each < VERDICTS.length ? each : -1));
  return rank === otherRank ? (value || 0) > (otherValue || 0) : rank > otherRank;
}

export const whole = (number) => number.toLocaleString("en-US");

export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

// What a row of each part is called, as in kerasdebug/diff/coverage.py.
export const NOUNS = {
  layer: "layer",
  state: "state variable",
  loss: "loss term",
  update: "update",
  metric: "metric",
};

/** "3 layers, 1 loss term and 4 updates", from the number of rows of each part. */
export function countRows(numbers) {
  const parts = Object.keys(NOUNS).filter((part) => numbers[part]);
  const words = parts.map((part) => count(numbers[part], NOUNS[part]));
  return [words.slice(0, -1).join(", "), words.at(-1)].filter(Boolean).join(" and ");
}

/** An error, where NaN means that it was not measured. */
export function error(number) {
  if (Number.isNaN(number)) return "–";
  if (!Number.isFinite(number)) return "∞";
  return number === 0 ? "0" : number.toExponential(1).replace("e+", "e");
}

export function ratio(number) {
  if (!Number.isFinite(number)) return error(number);
  return `${number < 10 ? number.toFixed(2) : number < 1e5 ? whole(Math.round(number)) : error(number)}×`;
}

/** A tensor's element, where NaN is a value like any other. */
export function value(number, digits = 7) {
  if (!Number.isFinite(number)) return String(number).replace("Infinity", "Inf");
  if (Number.isSafeInteger(number) && (digits >= 7 || Math.abs(number) < 1e5))
    return String(number);
  const rounded = Number(number.toPrecision(digits));
  const plain = Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e6;
  return plain ? String(rounded) : rounded.toExponential().replace("e+", "e");
}

/** A statistic, where NaN was not logged and infinity is a tensor that held NaN or Inf. */
export function size(number) {
  if (Number.isNaN(number)) return "–";
  return Number.isFinite(number) ? value(number, 3) : "NaN or Inf";
}

/** Rounds to neither 0% nor 100%, which mean none and all. */
export function percent(share) {
  if (Number.isNaN(share)) return "–";
  if (share === 0 || share === 1) return `${100 * share}%`;
  return `${Math.min(Math.max(100 * share, 0.1), 99.9).toFixed(1)}%`;
}

export const power = (exponent) => (exponent === 0 ? "1" : `1e${exponent}`);

/** A time in seconds since 1970, as in "Jan 1, 14:02:31". */
export function moment(time) {
  const day = {month: "short", day: "numeric"};
  const clock = {hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23"};
  return new Date(1000 * time).toLocaleString("en-US", {...day, ...clock});
}

export function seconds(number) {
  if (number == null) return "–";
  const [factor, unit] =
    number >= 0.9995 ? [1, "s"] : number >= 9.995e-4 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((number * factor).toPrecision(3))} ${unit}`;
}
