// What a heat map can show: two errors from a timeline, and three statistics from summaries.

import * as format from "./format.js";
import {clamp} from "./scales.js";

export const SHADES = 64;

/** A scale from low to high. The higher `rank` wins where cells share a pixel. */
const rising = (share, ends) => () => ({
  ramp: "--healthy",
  ends,
  rank: (value) => Math.round(clamp(share(value) || 0, 0, 1) * (SHADES - 1)),
  shade: (rank) => rank / (SHADES - 1),
});

/** A scale around the run's usual size. Both ends mean trouble, so the one further off wins. */
function aroundUsual({usual, decades}) {
  const half = SHADES / 2 - 1;
  return {
    ramp: "--sizes",
    ends: [usual - decades, usual + decades].map(format.power),
    rank(value) {
      const offset = clamp((Math.log10(value) - usual) / decades || 0, -1, 1);
      return 2 * Math.round(Math.abs(offset) * half) + (offset > 0);
    },
    shade: (rank) => 0.5 + ((rank % 2 ? 0.5 : -0.5) * (rank >> 1)) / half,
  };
}

export const METRICS = {
  ratio: {
    label: "Own",
    title: "Own error",
    help: "Each layer's own error, when it is fed the reference's inputs",
    text: (ratio) => `${format.ratio(ratio)} its limit`,
    scale: rising(Math.sqrt, ["0", "limit"]),
  },
  carried_error: {
    label: "Carried",
    title: "Carried error",
    help: "The error that has built up by this layer",
    text: format.error,
    scale: rising((error) => 1 + Math.log10(error) / 7, ["1e-7", "1"]),
  },
  sparsity: {
    label: "Sparsity",
    title: "Sparsity",
    help: "The share of a layer's outputs that are exactly zero",
    text: format.percent,
    // Half is usual for a ReLU, and what matters is the way from there to all.
    scale: rising((share) => share ** 2, ["0%", "100%"]),
  },
  activation: {
    label: "Activations",
    title: "Activation size",
    help: "The root mean square of a layer's outputs",
    text: format.size,
    scale: aroundUsual,
  },
  gradient: {
    label: "Gradients",
    title: "Gradient size",
    help: "The root mean square of the gradients of a layer's own weights",
    text: format.size,
    scale: aroundUsual,
  },
};

export const ERRORS = ["ratio", "carried_error"];
export const STATISTICS = ["sparsity", "activation", "gradient"];

export const isStatistic = (metric) => STATISTICS.includes(metric);

/** The statistic in which a finding shows best. */
export function metricOf({kind}) {
  if (kind === "dead_units") return "sparsity";
  return /gradient|update|stuck|loss_scale/.test(kind) ? "gradient" : "activation";
}
