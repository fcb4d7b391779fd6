"""`output_mismatch` goes by what layers and losses do, and not by their names."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

from tests.diagnosing.support import (
    BINARY,
    CLASSES,
    ONE_HOT,
    SEVERAL,
    SPARSE,
    VALUES,
    X,
    kinds,
    mismatch_of,
    network,
    trained,
)
from tests.support import BACKEND

pytestmark = pytest.mark.every_backend
LOGITS = losses.SparseCategoricalCrossentropy(from_logits=True)
BINARY_LOGITS = losses.BinaryCrossentropy(from_logits=True)


def own_softmax(x):
    return ops.exp(x) / ops.sum(ops.exp(x), axis=-1, keepdims=True)


def own_entropy(y, p):
    return -ops.sum(y * ops.log(p), axis=-1)


def own_logit_entropy(y, logits):
    return ops.softplus(logits) - y * logits


def dice(y, p):
    return 1 - 2 * ops.sum(y * p) / (ops.sum(y) + ops.sum(p))


def gaussian(y, out):
    """Its variance is a square, so every output is fine."""
    return ops.log(out[:, 1:] ** 2) + (y - out[:, :1]) ** 2 / out[:, 1:] ** 2


# The last layer's units and activation, the loss, the labels, and words of the finding.
BROKEN = {
    "one softmax": (1, own_softmax, "mse", BINARY, "gives 1 for every example"),
    "one categorical unit": (1, "sigmoid", "categorical_crossentropy", BINARY, "no gradient"),
    "a rounding loss": (1, None, lambda y, p: (y - ops.round(p)) ** 2, VALUES, "no gradient"),
    "logits": (3, None, SPARSE, CLASSES, "expects probabilities"),
    "logits in a log": (3, None, own_entropy, ONE_HOT, "expects probabilities"),
    "tanh": (1, "tanh", "binary_crossentropy", BINARY, "expects probabilities"),
    "relu": (3, "relu", "categorical_crossentropy", ONE_HOT, "expects probabilities"),
    "a negative rate": (1, None, "poisson", np.abs(VALUES), "or rates"),
    "softmax twice": (3, own_softmax, LOGITS, CLASSES, "for logits"),
    "sigmoid twice": (1, "sigmoid", own_logit_entropy, BINARY, "for logits"),
    "labels of -1": (1, None, BINARY_LOGITS, 2 * BINARY - 1, "from -1 to 1"),
    "several classes": (4, "softmax", "binary_crossentropy", SEVERAL, "add up to 1"),
    "competing sigmoids": (4, "sigmoid", "categorical_crossentropy", SEVERAL, "compete"),
    "fractions": (3, "softmax", SPARSE, CLASSES / 255, "fractions"),
    "broadcasting": (1, None, lambda y, p: (y[:, 0] - p) ** 2, VALUES, "shuffled"),
    "class numbers": (3, None, "mse", CLASSES[:, None], "with all 3"),
}

HEALTHY = {
    "softmax": (3, own_softmax, own_entropy, ONE_HOT),
    "logits": (3, None, LOGITS, CLASSES),
    "relu logits": (3, "relu", LOGITS, CLASSES),
    "own logits": (4, None, own_logit_entropy, SEVERAL),
    "smoothing": (3, "softmax", losses.CategoricalCrossentropy(label_smoothing=0.3), ONE_HOT),
    "no positive": (1, "sigmoid", "binary_crossentropy", 0 * BINARY),
    "dice": (4, "sigmoid", dice, SEVERAL),
    "hinge": (1, "tanh", "hinge", 2 * BINARY - 1),
    "a critic": (1, None, lambda y, p: y * p, 2 * BINARY - 1),
    "counts": (1, "softplus", "poisson", np.round(5 * np.abs(VALUES))),
    "a variance": (2, None, gaussian, VALUES),
    "huge labels": (1, None, "mse", 1e9 * VALUES),
    "cosines": (4, "sigmoid", "cosine_similarity", SEVERAL),
    "ignored": (2, "softmax", losses.SparseCategoricalCrossentropy(ignore_class=2), CLASSES),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_mismatch_is_named_at_the_last_layer(case):
    *last, y, words = BROKEN[case]
    found = mismatch_of(network(*last), X, y)
    assert (found.kind, found.layer) == ("output_mismatch", "head")
    assert words in found.evidence


@pytest.mark.parametrize("case", HEALTHY)
def test_what_fits_together_is_spared(case):
    *last, y = HEALTHY[case]
    assert mismatch_of(network(*last), X, y) is None


@pytest.mark.filterwarnings("ignore:.*from_logits")
def test_a_softmax_before_a_loss_for_logits_is_harmless_on_tensorflow_alone():
    model = network(3, "softmax", LOGITS)
    assert (mismatch_of(model, X, CLASSES) is None) == (BACKEND == "tensorflow")


def test_outputs_that_only_other_weights_would_spoil_are_found():
    model = network(1, None, "binary_crossentropy")
    model.get_layer("head").set_weights([np.zeros((16, 1)), np.array([0.5])])
    assert "with other weights" in mismatch_of(model, X, BINARY).evidence


def test_each_of_several_outputs_is_paired_with_its_own_labels():
    inputs = keras.Input((6,))
    heads = [layers.Dense(1, name="value")(inputs), layers.Dense(3, name="kind")(inputs)]
    model, y = keras.Model(inputs, heads), {"value": VALUES, "kind": CLASSES}
    model.compile("adam", {"value": "mse", "kind": SPARSE})
    assert mismatch_of(model, X, y).layer == "kind"
    model.compile("adam", {"value": "mse", "kind": LOGITS})
    assert mismatch_of(model, X, y) is None


def test_a_mismatch_silences_its_effects(tmp_path):
    model = network(1, "softmax", "binary_crossentropy")
    with pytest.warns(UserWarning, match="softmax"):
        found = trained(model, tmp_path, X, BINARY, epochs=11)
    assert [(x.kind, x.step) for x in found] == [("output_mismatch", 0)]


def test_labels_past_the_activation_stay_unreachable_labels(tmp_path):
    model = network(1, "sigmoid", "mse" if BACKEND == "torch" else "binary_crossentropy")
    assert kinds(trained(model, tmp_path, X, CLASSES[:, None])) == ["unreachable_labels"]


def test_a_nan_is_still_told_and_names_the_mismatch(tmp_path):
    mismatch, nan = trained(network(3, None, own_entropy), tmp_path, X, ONE_HOT)
    assert (mismatch.kind, nan.kind) == ("output_mismatch", "nan_loss")
    assert mismatch.evidence in nan.evidence
    assert nan.advice == mismatch.advice


def test_a_nan_names_a_recurrent_layers_unbounded_activation(tmp_path):
    rnn = layers.SimpleRNN(4, "relu", name="rnn")
    model = network(1, None, "mse", layers.RepeatVector(80), rnn)
    rnn.cell.recurrent_kernel.assign(2 * np.eye(4))
    nan = trained(model, tmp_path, X, VALUES)[-1]
    assert (nan.kind[:4], nan.layer) == ("nan_", "rnn")
    assert "unbounded activation relu" in nan.evidence
