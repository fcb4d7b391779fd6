"""Tuners and scikit-learn copy callbacks, and process pools pickle reports."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from kerasdebug.diff.records import LayerValues
from tests.events import synthetic
from tests.support import OverflowsInFloat16, Scaled, chain, normal

pytestmark = pytest.mark.every_backend

X = normal(8, 6)
HALF = "eager+mixed_float16"


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def fit(callbacks, *stack):
    model = chain(X, layers.Dense(6), *stack)
    model.compile("sgd", "mse")
    model.fit(X, X, batch_size=4, verbose=0, callbacks=callbacks)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_a_callback_has_its_settings_and_none_of_its_last_fit(duplicate, tmp_path):
    originals = [
        kd.DiffCallback(tmp_path / "first", target=HALF, every_steps=1, layers="dense*"),
        kd.SummaryCallback(tmp_path / "first"),
    ]
    used = duplicate(originals)
    fit(used, Scaled())  # This layer has no registered config, so the model can't be copied.
    copies = duplicate(used)
    for callback in copies:
        callback.log_dir = tmp_path / "second"
    fit(copies)
    for folder in ("first", "second"):
        assert kd.read(tmp_path / folder)[0].steps == [0, 1, 2]
        assert any((tmp_path / folder / "summaries").iterdir())


def test_a_copy_of_a_callback_shares_its_second_model(tmp_path):
    callback = kd.DiffCallback(tmp_path, target=chain(X, layers.Dense(6), Scaled(2.0)))
    fit([copy.deepcopy(callback)], Scaled(name="scaled"))
    assert kd.read(tmp_path)[0].report(0).culprit.name == "scaled"


@pytest.mark.parametrize("source", ["compare", "log"])
def test_a_copy_of_a_report_has_its_text_and_its_values(source, tmp_path):
    if source == "compare":
        report = kd.compare(chain(X, layers.Dense(6), OverflowsInFloat16()), X, HALF)
    else:
        synthetic.write_log(tmp_path, {0: synthetic.report({"relu": "wrong"})}, tensors="0,faults")
        report = kd.read(tmp_path)[0].report(0)
    for other in (copy.copy(report), copy.deepcopy(report), pickled(pickled(report))):
        assert str(other) == str(report)
        for index in (0, 1):
            np.testing.assert_equal(other.values(index).arrays(), report.values(index).arrays())
        assert other.values(2) is None
        assert source == "compare" or other.why_no_values(2) == report.why_no_values(2)


def test_a_pickle_of_a_large_report_has_the_culprits_values_and_says_what_it_left_out():
    large = np.zeros(10**7, "float32")
    report = dataclasses.replace(
        synthetic.report({"l2_norm": "wrong"}), values=lambda index: LayerValues(large, large)
    )
    other = pickled(report)
    assert [other.values(index) is not None for index in range(5)] == [0, 0, 0, 1, 0]
    assert "pickled" in other.why_no_values(0)
    assert copy.deepcopy(report).values(0) is not None
