"""An accelerator's own kernels raise no false alarm, and hide no fault."""

from unittest import mock

import keras
import pytest
from keras import layers

import kerasdebug as kd
from tests import zoo
from tests.gpu.support import NEEDS_GPU, needs_cudnn, needs_stand_in
from tests.stand_ins import CUDNN
from tests.support import chain, names, normal, only_on

pytestmark = NEEDS_GPU
X, IDS = normal(8, 5, 4), zoo.padded_ids()


def bidirectional():
    both = layers.Bidirectional(layers.LSTM(6, return_sequences=True), name="both")
    model = chain(X, layers.Dense(4), both, layers.Dense(2))
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize("sides", [{"target": "gpu"}, {"target": "cpu", "reference": "gpu"}])
def test_a_fused_bidirectional_layer_agrees(sides):
    report = kd.compare(bidirectional(), X, y=normal(8, 5, 2), **sides)
    assert report.ok
    assert all("its parent answers" in x.cause and x.parent == "both" for x in report.unchecked)
    assert report.output.verdict == "ok"


@needs_stand_in
@only_on("jax", "torch")
@needs_cudnn
def test_a_fault_in_the_fused_kernel_is_the_bidirectional_layers():
    with mock.patch.object(CUDNN, "factor", 1.05):
        assert names(kd.compare(bidirectional(), X, "gpu", training=True).faults) == ["both"]


def masked(kind, *after, hands_mask_on=True, **options):
    recurrent = kind(6, return_sequences=True, name="rnn", **options)
    recurrent.supports_masking = hands_mask_on  # That depends on the version of Keras.
    return chain(IDS, layers.Embedding(30, 4, mask_zero=True), recurrent, *after)


@only_on("tensorflow")
@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
@pytest.mark.parametrize(
    "after", [list, lambda: [layers.Dense(2)], lambda: [layers.GlobalAveragePooling1D()]]
)
def test_zeros_at_masked_steps_are_no_fault(kind, after):
    report = kd.compare(masked(kind, *after()), IDS, "gpu", training=True)
    report.assert_ok(strict=True)
    assert "Masked steps were not compared" in " ".join(report.not_compared)


@only_on("tensorflow")
@pytest.mark.parametrize("hands_mask_on", [True, False])
def test_a_tagger_with_padding_trains_without_a_fault(hands_mask_on):
    model = masked(layers.LSTM, layers.Dense(3, "softmax"), hands_mask_on=hands_mask_on)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    kd.compare(model, IDS, "gpu+graph", y=IDS % 3).assert_ok(strict=True)


@only_on("tensorflow")
@pytest.mark.filterwarnings("ignore:Layer '")
def test_masked_steps_that_reach_the_outputs_are_a_fault_which_the_advice_clears():
    report = kd.compare(masked(layers.LSTM, layers.Flatten(), layers.Dense(2)), IDS, "gpu")
    assert names(report.faults) == ["rnn"]
    assert "zero_output_for_mask=True" in report.culprit.cause
    cured = masked(layers.LSTM, layers.Flatten(), layers.Dense(2), zero_output_for_mask=True)
    kd.compare(cured, IDS, "gpu", training=True).assert_ok(strict=True)


@needs_stand_in
@only_on("tensorflow")
def test_a_fault_at_the_other_steps_is_still_found():
    keras.utils.set_random_seed(0)
    with mock.patch.object(CUDNN, "factor", 1.05):
        report = kd.compare(masked(layers.LSTM, layers.Dense(2)), IDS, "gpu")
    assert names(report.faults) == ["rnn"]
    assert "differs by 5" in report.culprit.cause
