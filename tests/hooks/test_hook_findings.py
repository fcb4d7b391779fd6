"""The health rules, in a session."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import kerasdebug as kd
from kerasdebug.hooks import SummaryHook
from tests.hooks import training


def findings(log_dir, middle=lambda x: x, change=lambda x, step: x):
    with training.new_graph():
        model = training.classifier(middle=middle, update=tf.train.AdamOptimizer().minimize)
        model.feeds = lambda n: {model.x: change(training.X[n % 6], n), model.y: training.Y[n % 6]}
        training.train(model, [SummaryHook(log_dir)], range(101))
    return kd.findings(log_dir)


def silenced(x):
    return training.dense(x, 8, "dead", activation=lambda x: tf.nn.relu(x - 50))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"middle": silenced}, [("dead_units", "dead")]),
        ({"change": lambda x, step: 128 + 50 * x}, [("unscaled_inputs", "hidden")]),
    ],
)
def test_a_finding_is_printed_once_and_stored(options, expected, tmp_path, capsys):
    found = findings(tmp_path, **options)
    assert [(x.kind, x.layer) for x in found] == expected
    assert capsys.readouterr().out == "".join(f"kerasdebug: {x}\n" for x in found)


def test_a_nan_between_logged_steps_has_its_step(tmp_path):
    (finding,) = findings(tmp_path, change=lambda x, step: x * np.inf if step == 40 else x)
    assert finding.kind == "nan"
    assert finding.step in (40, 41, 42)
