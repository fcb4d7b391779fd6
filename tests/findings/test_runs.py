"""Real runs: each broken one has one finding, which names its cause, and no healthy one has any."""

import keras
import numpy as np
import pytest

import kerasdebug as kd
from benchmarks.findings import BROKEN, HEALTHY, LABELS, X, dense, findings_of, is_right, stack
from tests.support import to_numpy

QUICK = (
    "pixels from 0 to 255",
    "pixels through Rescaling",
    "prices beside an embedding",
    "a sigmoid on labels in the tens",
    "a model that is frozen whole",
    "a siamese pair, in which a bias cancels",
    "padded labels that a mask leaves out",
)


def cases(names):
    heavy = [pytest.mark.thorough, pytest.mark.every_backend]
    return [pytest.param(name, marks=[] if name in QUICK else heavy) for name in names]


@pytest.mark.parametrize("name", cases(BROKEN))
def test_a_broken_run_has_one_finding_that_names_its_cause(name):
    make, kind, layer = BROKEN[name]
    found = findings_of(make)
    assert is_right(found, kind, layer), found


@pytest.mark.parametrize("name", cases(HEALTHY))
def test_a_healthy_run_has_none(name):
    assert findings_of(HEALTHY[name]) == []


@pytest.mark.every_backend
def test_the_stored_measures_agree_with_numpy_and_the_terminal_with_the_log(tmp_path, capsys):
    from kerasdebug.events.summary_reader import SummaryReader

    keras.utils.set_random_seed(0)
    bias = keras.initializers.Constant(np.where(np.arange(32) < 30, -50.0, 1.0).tolist())
    model = stack(dense("a", "tanh"), dense("b", bias_initializer=bias))
    model.get_layer("a").kernel.assign(3 * model.get_layer("a").kernel)
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    before = to_numpy(model.get_layer("head").kernel.value).copy()
    hidden = np.tanh(X[:32] @ to_numpy(model.get_layer("a").kernel.value))
    callback = kd.SummaryCallback(tmp_path)
    model.fit(X[:32], np.eye(4)[LABELS[:32]], verbose=0, callbacks=[callback])

    reader = SummaryReader(tmp_path)
    reader.refresh()
    (run,) = reader.runs
    measures = run._open.measures
    change = to_numpy(model.get_layer("head").kernel.value) - before
    assert measures["dead"] == {"b": 30 / 32}
    assert measures["saturated"]["a"] == pytest.approx(np.mean(abs(hidden) > 15 / 16), abs=0.002)
    assert measures["update"]["head/kernel"] == pytest.approx(np.sqrt(np.mean(change**2)), 1e-4)
    assert run.table.layers == ["a", "b", "head"]
    assert run.table.highs[1, 0, 0] == pytest.approx(np.sqrt(np.mean(hidden**2)), 1e-4)

    for _ in range(4):  # No fit is long enough to be judged by itself.
        model.fit(X[:1600], np.eye(4)[LABELS[:1600]], verbose=0, callbacks=[callback])
    (finding,) = kd.findings(tmp_path)
    assert (finding.kind, finding.layer, finding.step) == ("dead_units", "b", 0)
    assert capsys.readouterr().out == f"kerasdebug: {finding}\n"
