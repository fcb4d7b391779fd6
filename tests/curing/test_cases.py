"""Every real bug of precision is cured, with no layer to spare, in a file that works by itself."""

import keras
import pytest

import kerasdebug as kd
from benchmarks.cure import PRECISION_CASES, labelled
from tests.curing.support import assert_cured_by_the_fewest, error_of, run_tflite
from tests.support import only_on, to_numpy

pytestmark = only_on("tensorflow")


@pytest.mark.parametrize("case", PRECISION_CASES, ids=lambda case: case.name)
def test_a_real_bug_is_cured(case, tmp_path):
    if not case.is_present:
        pytest.skip("this machine doesn't have the bug")
    model, x, y = labelled(case)
    cure = kd.cure(model, x, case.target, y=y)
    assert_cured_by_the_fewest(cure, model, x, case.target, y)

    if case.is_runtime:
        path = cure.save(tmp_path / "cured.tflite")
        assert path.stat().st_size == cure.after.size
        found = run_tflite(path, x)
    else:
        found = to_numpy(keras.saving.load_model(cure.save(tmp_path / "cured.keras"))(x))
    error = error_of(found, model(x))
    # An error of 0 would mean that nothing was left in 16 bits or int8.
    assert 1e-5 < error < (0.06 if case.is_runtime else 0.01)
    assert cure.report.output_error == pytest.approx(error, rel=0.01)
    assert error < cure.before.output_error
