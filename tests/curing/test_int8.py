"""`keep_float32=` and `cure` for litert:int8."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from benchmarks import cases
from tests.curing.support import assert_cured_by_the_fewest, error_of, run_tflite
from tests.support import chain, normal, only_on

pytestmark = only_on("tensorflow")

INT8 = "litert:int8"
X = normal(32, 6)


def exact(model, x, keep):
    """The layers whose own error is far below what int8 allows."""
    report = kd.compare(model, x, INT8, keep_float32=keep)
    return [row.name for row in report.layers if row.own_error < 1e-5]


@pytest.mark.parametrize("name", ["first", "middle", "last"])
def test_only_the_chosen_layer_is_left_unquantized(name):
    model = chain(X, *(layers.Dense(8, "tanh", name=each) for each in ("first", "middle", "last")))
    assert exact(model, X, name) == [name]
    assert not [layer for layer in model.layers if "call" in vars(layer)]


def test_the_right_one_of_many_outputs_is_left_unquantized():
    model, x = cases.wired(X, lambda x: [layers.Dense(2 + n, name=f"d{n}")(x) for n in range(12)])
    assert sorted(exact(model, x, ["d2", "d10"])) == ["d10", "d2"]


@pytest.mark.parametrize(("keep", "found"), [("conv", ["norm"]), ("head", ["relu"])])
def test_a_kept_layer_keeps_those_that_it_is_fused_with_and_no_others(keep, found):
    x = normal(2, 8, 8, 3)
    first = layers.Conv2D(4, 3, name="conv"), layers.BatchNormalization(name="norm")
    model = chain(x, *first, layers.Conv2D(4, 3, name="head"), layers.ReLU(name="relu"))
    assert exact(model, x, keep) == found


def test_a_relu_that_is_fused_into_the_last_operator_raises_no_alarm():
    x = normal(2, 8, 8, 3)
    model = chain(x, layers.Conv2D(4, 3), layers.Conv2D(4, 3), layers.ReLU())
    kd.compare(model, x, INT8).assert_ok()


def test_an_operator_with_several_outputs_is_kept_too():
    x = normal(4, 3, 5)
    model = chain(x, layers.LSTM(4, name="lstm"), layers.Dense(2))
    assert exact(model, x, "lstm") == ["lstm"]


def test_a_plain_operation_can_be_kept():
    def wire(inputs):
        return layers.Dense(4)(ops.sin(layers.Dense(8)(inputs)) * ops.tanh(inputs[:, :1]))

    model, x = cases.wired(X, wire)
    (product,) = (op.name for op in model.operations if type(op).__name__ == "Multiply")
    assert product not in exact(model, x, ())
    assert product in exact(model, x, product)


class LogOfPower(keras.Model):
    def __init__(self):
        super().__init__(name="own")
        self.first, self.last = layers.Dense(16), layers.Dense(4)

    def call(self, x):
        hidden = self.first(x)
        return self.last(ops.log(hidden * hidden + 1e-6))


def test_a_models_own_code_is_kept_without_its_layers(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    model = LogOfPower()
    cure = kd.cure(model, X, INT8)
    assert cure.keep_float32 == ["own"]
    assert_cured_by_the_fewest(cure, model, X, INT8)
    path = cure.save(tmp_path / "cured.tflite")
    tensors = Interpreter(str(path)).get_tensor_details()
    kernels = [x["dtype"] for x in tensors if tuple(x["shape"]) in ((16, 6), (4, 16))]
    assert kernels == [np.int8, np.int8]
    assert error_of(run_tflite(path, X), model(X)) < cure.before.output_error / 2
    assert f"Even so, {cure.report.output.cause}" in cure.summary


def test_the_layers_that_the_culprit_feeds_are_kept_too_and_the_report_is_the_files(tmp_path):
    model, x = cases.int8_concat_ranges()
    cure = kd.cure(model, x, INT8)
    assert cure.keep_float32 == [layer.name for layer in model.layers[-3:]]
    assert '"culprit",  # Concatenate' in str(cure)
    path = cure.save(tmp_path / "cured.tflite")
    again = kd.compare(model, x, path)
    assert (again.target, again.output_error) == (cure.report.target, cure.report.output_error)
    small = np.s_[..., 4:]  # The channels that int8 had wiped out.
    assert error_of(run_tflite(path, x)[small], model(x)[small]) < 0.01


def test_a_fault_of_the_converter_is_not_put_down_to_precision():
    # Its calibration also finds an infinite range, on which TensorFlow's quantizer crashes.
    cure = kd.cure(*cases.litert_softplus_overflow(), INT8)
    assert "Precision is not the cause: the check fails on litert too. culprit" in cure.summary
    assert not cure.report.ok


def test_labels_are_refused():
    model = chain(X, layers.Dense(2))
    model.compile("sgd", "mse")
    with pytest.raises(kd.UsageError, match="Leave y= out"):
        kd.cure(model, X, INT8, y=normal(32, 2))


def test_each_check_converts_the_model_once(monkeypatch):
    import tensorflow as tf

    converted, convert = [], tf.lite.TFLiteConverter.convert
    monkeypatch.setattr(
        tf.lite.TFLiteConverter, "convert", lambda self: converted.append(self) or convert(self)
    )
    assert kd.cure(*cases.int8_log_of_softmax(), INT8).checks == len(converted) > 2


@pytest.mark.thorough
def test_a_fault_that_moves_down_a_long_chain_is_followed_to_its_end():
    small = layers.Dense(4, name="small")

    def wire(inputs):
        branches = [layers.Rescaling(200.0)(layers.Dense(4)(inputs)), small(inputs)]
        hidden = layers.Concatenate()(branches)
        for _ in range(4):  # Each is at fault only once those before it are kept.
            hidden = layers.ZeroPadding1D((0, 1))(hidden)
        return hidden

    model, x = cases.wired(normal(8, 6, 4), wire)
    cure = kd.cure(model, x, INT8)
    chained = [layer.name for layer in model.layers[-5:]]
    # The quantizer rounds a Concatenate's inputs to one scale even if it leaves that unquantized.
    assert cure.keep_float32 == ["small", *chained]
    assert kd.compare(model, x, INT8, keep_float32=chained).culprit.name == chained[0]
    assert cure.report.ok
