"""Each real divergence in `benchmarks/cases.py` names its culprit, and no other layer."""

import numpy as np
import pytest

import kerasdebug as kd
from benchmarks.cases import CASES
from tests.support import only_on

pytestmark = [only_on("tensorflow"), pytest.mark.slow]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_culprit_alone_is_named(case):
    if not case.is_present:
        pytest.skip("it needs another processor or converter, or the Keras of `make test-oldest`")
    model, x = case.build()
    gradients = None if case.is_runtime else True
    report = kd.compare(model, x, case.target, reference=case.reference, gradients=gradients)
    if np.isnan(np.float32(x)).any() and report.output_error < np.inf:
        assert not report.faults
        pytest.skip("this processor passes a NaN through a maximum alike on both sides")
    assert [(fault.name, fault.phase) for fault in report.faults] == [("culprit", case.phase)]
    assert "unless its output is" not in report.culprit.cause  # It needs no bisection.
    assert report.culprit.wrong_side not in case.right
    if len(case.right) == 1 and not np.isnan(np.float32(x)).any() and "deconv" not in case.name:
        assert report.culprit.wrong_side is not None
