"""Tensors that are hard to summarize."""

import ml_dtypes
import numpy as np


def _spoiled(size, rng):
    values = rng.standard_normal(size, "float32")
    values[rng.integers(0, size, 3)] = [np.nan, np.inf, -np.inf]
    return values


def _huge_range(size, rng):
    return np.float32(rng.choice([-1, 1], size) * 10 ** rng.uniform(-37, 38.5, size))


KINDS = {
    "normal": lambda size, rng: np.float32(
        rng.normal(rng.normal(), 10 ** rng.uniform(-3, 3), size)
    ),
    "relu": lambda size, rng: np.maximum(rng.standard_normal(size, "float32"), 0),
    "close together": lambda size, rng: np.float32(rng.normal(-1000, 1e-3, size)),
    "constant": lambda size, rng: np.full(size, rng.choice([0, -2.5, 1e30]), "float32"),
    "on the edges": lambda size, rng: np.float32(rng.integers(-64, 65, size) / 16),
    "tiny": lambda size, rng: np.float32(rng.uniform(1, 9, size) * 1e-36),
    "huge range": _huge_range,
    "nan and inf": _spoiled,
    "all nan": lambda size, rng: np.full(size, np.nan, "float32"),
    "float16": lambda size, rng: np.float16(rng.normal(0, 1e4, size)),
    "bfloat16": lambda size, rng: rng.standard_normal(size).astype(ml_dtypes.bfloat16),
    "float64": lambda size, rng: rng.standard_normal(size) * 10 ** rng.uniform(-140, 140),
    "int64": lambda size, rng: rng.integers(2**40, 2**40 + 500, size),
    "uint8": lambda size, rng: rng.integers(0, 256, size, "uint8"),
    "bool": lambda size, rng: rng.random(size) < 0.3,
}


def sample(kind, size, rng):
    return KINDS[kind](size, rng)
