"""Rows made of a few numbers. Any answer can be given as a keyword: a value, or a function."""

import numpy as np

from kerasdebug.diff.judging.forward import judge_rows
from kerasdebug.diff.judging.gradients import GradientJudge
from kerasdebug.diff.judging.limits import FORMATS, Limits
from kerasdebug.diff.judging.outcomes import OK, Outcome
from kerasdebug.diff.judging.questions import GradientRow, Row, TensorPair

X = np.float32(np.linspace(1, 2, 64)).reshape(16, 4)
# Plus and minus 1 in turn: an error of this form is no wrong scale.
ZIGZAG = np.float32(np.indices(X.shape).sum(axis=0) % 2 * 2 - 1)


def _answer(row, answers):
    for name, answer in answers.items():
        is_question = callable(getattr(row, name, None)) and not callable(answer)
        assert hasattr(row, name), name
        setattr(row, name, (lambda *_, fixed=answer, **__: fixed) if is_question else answer)


class FakeRow(Row):
    """It has one tensor, whose key is "y"."""

    number_format = None

    def __init__(self, reference, target, dtype="float32", name="row", pair=None, **answers):
        self.name, self.number_format = name, FORMATS[dtype]
        self._pair = TensorPair(np.asarray(reference), np.asarray(target), **(pair or {}))
        _answer(self, answers)

    def tensors(self):
        return ["y"]

    def pair(self, key):
        return self._pair


def judge(*rows, tolerance=1.0):
    """Return the last row's outcome."""
    return judge_rows(rows, Limits.with_tolerance(tolerance))[rows[-1].name]


class FakeGradients(GradientRow):
    """`sides` are functions of the upstream gradient, the variation and the jitter, if any."""

    def __init__(self, reference, target, dtype="float32", upstream=X, forward=None, **answers):
        self.forward = forward or FakeRow(X, X, dtype)
        self.number_format, self.upstream = FORMATS[dtype], {"y": upstream}
        self._sides = {"reference": reference, "noise": reference, "target": target}
        self.reference = {"x": reference(upstream, None, None)}
        self.shapes = {"x": self.reference["x"].shape}
        _answer(self, answers)

    def rerun(self, side, upstream, variation, change=None):
        return {"x": self._sides[side](upstream["y"], variation, change)}


def times(factor):
    return lambda upstream, *_: upstream * np.float32(factor)


def judge_gradients(*args, **kwargs):
    return gradient_result(*args, **kwargs).metrics


def gradient_result(row, forward=None, tolerance=1.0, error=None):
    def run_target(upstream, wanted):
        yield "row", error or {"x": row._sides["target"](upstream["row"]["y"], None, None)}

    judge = GradientJudge(Limits.with_tolerance(tolerance))
    return judge.judge([row], {"row": forward or Outcome(OK)}, run_target)["row"]
