"""Batches that are sparse, hold strings, or can't be taken at all."""

import keras
import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from kerasdebug.capture.backend import load_backend
from tests.support import chain, normal, only_on

pytestmark = pytest.mark.every_backend

HALF = "eager+mixed_float16"


def test_a_step_whose_batch_cannot_be_taken_stores_no_check(tmp_path, monkeypatch, capsys):
    x = normal(30, 6)
    model = chain(x, layers.Dense(2))
    model.compile("sgd", "mse")

    def out_of_memory(self, batch):
        raise MemoryError("no room for a copy")

    def fail_at_step_1(batch, logs):
        monkeypatch.undo()
        if batch == 1:
            monkeypatch.setattr(type(load_backend()), "copy_batch", out_of_memory)

    callbacks = [
        kd.DiffCallback(tmp_path, target=HALF, every_steps=1),
        keras.callbacks.LambdaCallback(on_train_batch_begin=fail_at_step_1),
    ]
    with pytest.warns(kd.KerasDebugWarning, match="Step 1 could not be checked"):
        model.fit(x, x[:, :2], batch_size=10, verbose=0, callbacks=callbacks)
    assert kd.read(tmp_path)[0].steps == [0, 2, 3]
    closing_line = capsys.readouterr().out.splitlines()[-1]
    assert "over 3 checks, nor in 1 loss term or 2 updates." in closing_line
    assert ". 1 check failed. Checking took " in closing_line


@only_on("tensorflow")
def test_a_layer_that_gives_strings_does_not_cost_the_others_their_values(tmp_path):
    import tensorflow as tf

    words = keras.Input((1,), dtype="string")
    lower = layers.Lambda(tf.strings.lower, output_shape=(1,), dtype="string", name="lower")(words)
    ids = layers.Hashing(8, name="ids")(lower)
    model = keras.Model(words, layers.Embedding(8, 2, name="table")(ids))
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensors(([["A"], ["b"]], normal(2, 1, 2)))
    model.fit(data, verbose=0, shuffle=False, callbacks=[kd.DiffCallback(tmp_path, target=HALF)])
    report = kd.read(tmp_path)[0].report(0)
    stored = {row.name: report.values(row.index) is not None for row in report.layers}
    assert stored == {"lower": False, "ids": True, "table": True}
    assert "not numbers" in report.why_no_values(0)


@only_on("tensorflow", "jax")
def test_sparse_batches_may_differ_in_their_number_of_values(tmp_path):
    sparse = pytest.importorskip("scipy.sparse")

    x = normal(20, 6)
    x[:10, 1:], x[10:, 3:] = 0, 0
    model = keras.Sequential([keras.Input((6,), sparse=True), layers.Dense(2, name="dense")])
    model.compile("sgd", "mse")
    callbacks = [
        kd.DiffCallback(tmp_path, target="mixed_float16", every_steps=1),
        kd.SummaryCallback(tmp_path, every_steps=1),
    ]
    model.fit(sparse.csr_matrix(x), x[:, :2], 10, shuffle=False, verbose=0, callbacks=callbacks)
    (timeline,) = kd.read(tmp_path)
    assert [timeline.report(step).ok for step in timeline.steps] == [True] * 3
    first, second = (timeline.report(step).values(0).reference for step in (0, 1))
    assert not np.array_equal(first, second)
