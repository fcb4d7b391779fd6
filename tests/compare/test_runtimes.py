"""LiteRT and ONNX Runtime, by word and by file."""

import io
import json
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from kerasdebug.cli.main import main
from kerasdebug.errors import UsageError
from tests.support import Block, chain, names, normal, only_on, row, seeded, to_numpy

WORDS = ("litert", "litert:float16", "litert:dynamic", "litert:int8", "onnx")
IMAGES = normal(4, 8, 8, 8)  # As many channels as rows, so that shapes can't tell the layout.
ROWS = normal(6, 5)
needs_tensorflow = only_on("tensorflow")


def convnet(prefix=""):
    def named(kind, name, *args, **kwargs):
        return kind(*args, name=prefix + name, **kwargs)

    x = keras.Input(IMAGES.shape[1:])
    stem = named(layers.Conv2D, "conv", 8, 3, padding="same")(x)
    stem = named(layers.ReLU, "relu", 6.0)(named(layers.BatchNormalization, "norm")(stem))
    inner = [named(layers.DepthwiseConv2D, "depth", 3, padding="same")]
    inner += [named(layers.Activation, "tanh", "tanh"), named(layers.Conv2D, "point", 8, 1)]
    y = named(layers.Add, "add")([named(keras.Sequential, "block", inner)(stem), stem])
    y = named(layers.Dropout, "drop", 0.5)(named(layers.MaxPooling2D, "pool")(y))
    y = named(layers.Dense, "head", 10)(named(layers.Flatten, "flat")(y))
    return seeded(keras.Model(x, y, name=prefix + "net"))


def to_litert(model, specs, path, **settings):
    import tensorflow as tf

    function = tf.function(lambda *x: model(x[0] if len(x) == 1 else list(x)), autograph=False)
    concrete = function.get_concrete_function(*(tf.TensorSpec(shape) for shape in specs))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
    vars(converter).update(settings)
    path.write_bytes(converter.convert())
    return path


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """Files of a model with other layer names. The LiteRT one takes three examples at a time."""
    folder, model = tmp_path_factory.mktemp("shipped"), convnet("old_")
    model(IMAGES)
    model.export(folder / "net.onnx", format="onnx", verbose=False)
    tflite = to_litert(model, [(3, 8, 8, 8)], folder / "net.tflite")
    return {"onnx": folder / "net.onnx", "litert": tflite}


@needs_tensorflow
@pytest.mark.parametrize("word", WORDS)
def test_a_healthy_convnet_agrees_and_fused_layers_point_to_their_group(word, capfd):
    model = convnet()
    capfd.readouterr()  # TensorFlow prints when it starts, if this is the first test.
    report = kd.compare(model, IMAGES, word)
    report.assert_ok()
    assert report.target.words == word
    assert ("CPUExecutionProvider" if word == "onnx" else "XNNPACK") in report.target.detail
    assert set(names(report.unchecked)) <= {"conv", "norm"}
    if word != "onnx":
        assert "fused into relu" in row(report, "conv").cause
    assert bool(report.by_harm) == (word in ("litert:dynamic", "litert:int8"))
    assert capfd.readouterr() == ("", "")


class Encoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(20, 8, name="table")
        self.attention = layers.MultiHeadAttention(2, 4, name="attention")
        self.norm = layers.LayerNormalization(name="norm")
        self.block = Block(layers.Dense(8, name="dense"), name="block")

    def call(self, ids):
        x = self.table(ids)
        x = self.block(self.block(self.norm(x + self.attention(x, x))))
        return {"mean": ops.mean(x, axis=1), "first": x[:, 0]}


@needs_tensorflow
@pytest.mark.parametrize("word", ["litert:int8", pytest.param("onnx", marks=pytest.mark.thorough)])
def test_every_layer_of_a_subclassed_transformer_is_found(word):
    ids, model = np.random.default_rng(0).integers(0, 20, (4, 6)).astype("int32"), Encoder()
    model(ids)
    report = kd.compare(seeded(model), ids, word)
    report.assert_ok(strict=True)
    assert {"attention/query", "block#2/dense"} <= set(names(report.layers))


@needs_tensorflow
@pytest.mark.thorough
@pytest.mark.parametrize("word", WORDS)
def test_an_lstm_agrees(word):
    x = normal(4, 6, 16)
    kd.compare(chain(x, layers.LSTM(32), layers.Dense(3)), x, word).assert_ok(strict=True)


@needs_tensorflow
@pytest.mark.parametrize("word", ["litert", "onnx"])
def test_tensors_that_a_layer_holds_outside_of_its_weights_are_exported_too(word):
    scaling = layers.Normalization(mean=np.arange(5.0), variance=np.full(5, 4.0))
    kd.compare(chain(ROWS, scaling, layers.Activation("tanh")), ROWS, word).assert_ok(strict=True)


@needs_tensorflow
@pytest.mark.parametrize("runtime", ["litert", "onnx"])
@pytest.mark.parametrize("change", [1.01, -1.0])
def test_a_file_with_one_other_weight_has_that_layer_named(shipped, runtime, change):
    model = convnet()
    kernel = model.get_layer("block").get_layer("depth").kernel
    kernel.assign(kernel * change)
    report = kd.compare(model, IMAGES, shipped[runtime])
    assert names(report.faults) == ["block/depth"]
    assert report.culprit.own_error == pytest.approx(abs(1 - change) / abs(change), rel=1e-3)
    assert "was exported from these weights" in report.culprit.cause
    # The file still computes what the unchanged model does.
    expected, actual = to_numpy(model(IMAGES)), to_numpy(convnet()(IMAGES))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert report.output_error == pytest.approx(error, rel=1e-2)


@needs_tensorflow
def test_a_file_of_other_weights_throughout_blames_the_first_group(shipped):
    model = convnet()
    for weight in model.weights:
        if weight.name == "kernel":
            weight.assign(normal(*weight.shape, scale=0.1))
    report = kd.compare(model, IMAGES, shipped["litert"])
    assert names(report.faults) == ["relu", "block/depth", "block/point", "head"]
    assert "together with conv and norm" in report.culprit.cause


@needs_tensorflow
@pytest.mark.parametrize("runtime", ["litert", "onnx"])
def test_a_file_of_another_model_is_refused(shipped, runtime, tmp_path):
    other = chain(IMAGES, layers.Conv2D(3, 2), layers.Flatten(), layers.Dense(10))
    with pytest.raises(UsageError, match="holds another model"):
        kd.compare(other, IMAGES, shipped[runtime])
    with pytest.raises(UsageError, match=r"it takes .* and the batch is \(6, 5\)"):
        kd.compare(chain(ROWS, layers.Dense(2)), ROWS, shipped[runtime])
    damaged = tmp_path / shipped[runtime].name
    damaged.write_bytes(shipped[runtime].read_bytes()[:900])
    with pytest.raises(UsageError, match="doesn't load"):
        kd.compare(other, IMAGES, damaged)


@needs_tensorflow
def test_a_stateful_layer_is_calibrated_on_inputs_in_their_order():
    x = [normal(4, 5, 3), 50 * normal(4, 2)]
    inputs = [keras.Input(batch_shape=each.shape) for each in x]
    parts = layers.LSTM(6, stateful=True)(inputs[0]), layers.Dense(6)(inputs[1])
    kd.compare(seeded(keras.Model(inputs, parts)), x, "litert:int8").assert_ok()


@needs_tensorflow
def test_an_augmentation_that_hands_on_the_inputs_is_no_gap():
    model = chain(IMAGES, layers.RandomFlip(), layers.Conv2D(2, 3))
    kd.compare(model, IMAGES, "onnx").assert_ok(strict=True)


@needs_tensorflow
def test_inputs_and_outputs_are_paired_in_any_order(tmp_path):
    a, b = keras.Input((5,)), keras.Input((5,))
    first, second = layers.Dense(4)(a), layers.Dense(4, activation="tanh")(b)
    outputs = [first, layers.Subtract()([first, second])]
    swapped = keras.Model([b, a], outputs[::-1])
    path = to_litert(swapped, [(None, 5)] * 2, tmp_path / "two.tflite")
    report = kd.compare(keras.Model([a, b], outputs), [ROWS, normal(6, 5, seed=2)], path)
    report.assert_ok(strict=True)


@needs_tensorflow
def test_an_integer_file_that_was_calibrated_on_other_data_is_clipped(tmp_path):
    import tensorflow as tf

    x = normal(64, 5)
    model = chain(x, layers.Dense(8, name="wide"), layers.Activation("tanh"), layers.Dense(4))

    def convert(calibration):
        return to_litert(
            model,
            [(None, 5)],
            tmp_path / "int8.tflite",
            optimizations=[tf.lite.Optimize.DEFAULT],
            representative_dataset=lambda: [[calibration]],
            inference_input_type=tf.int8,
            inference_output_type=tf.int8,
        )

    kd.compare(model, x, convert(x)).assert_ok()
    report = kd.compare(model, x, convert(x / 3))
    assert (report.culprit.name, report.culprit.symptom) == ("wide", "is clipped in int8")


def write_onnx(path, model, activation):
    """The file is written by hand, so that no exporter is needed."""
    import onnx

    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float[N, 5] x) => (float[N, 3] y) '
        f"{{ a = MatMul(x, w0) b = {activation}(a) y = MatMul(b, w1) }}"
    )
    for at, name in enumerate(("first", "last")):
        kernel = to_numpy(model.get_layer(name).kernel)
        graph.graph.initializer.append(onnx.numpy_helper.from_array(kernel, f"w{at}"))
    onnx.save(graph, path)
    return path


def perceptron():
    bend = layers.Activation("tanh", name="bend")
    return chain(ROWS, layers.Dense(7, name="first"), bend, layers.Dense(3, name="last"))


@pytest.mark.every_backend
@pytest.mark.parametrize("activation", ["Tanh", "Softsign", "Identity"])
def test_a_file_is_checked_on_every_backend(activation, tmp_path):
    model = perceptron()
    report = kd.compare(model, ROWS, write_onnx(tmp_path / "m.onnx", model, activation))
    assert names(report.faults) == ([] if activation == "Tanh" else ["bend"])
    assert report.ok == (activation == "Tanh")
    assert not report.unchecked


@needs_tensorflow
def test_an_onnx_file_that_its_runtime_quantized_is_judged_in_steps(shipped, tmp_path):
    from onnxruntime import InferenceSession, quantization

    class Batches(quantization.CalibrationDataReader):
        left = iter([{InferenceSession(shipped["onnx"]).get_inputs()[0].name: IMAGES}])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(shipped["onnx"], tmp_path / "int8.onnx", Batches())
    report = kd.compare(convnet(), IMAGES, tmp_path / "int8.onnx")
    report.assert_ok()
    assert "int8" in report.target.detail
    assert {"block/depth", "head"} <= set(names(report.by_harm))


@needs_tensorflow
def test_the_command_takes_a_file(tmp_path, capsys):
    model = perceptron()
    model.save(tmp_path / "m.keras")
    path = write_onnx(tmp_path / "m.onnx", model, "Relu")
    assert main(["compare", str(tmp_path / "m.keras"), "--target", str(path), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["culprit"] == "bend"


@needs_tensorflow
@pytest.mark.parametrize(
    ("word", "module"), [("litert", "ai_edge_litert.interpreter"), ("onnx", "tf2onnx")]
)
def test_a_missing_extra_names_its_install_command(word, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"pip install 'kerasdebug\[{word}\]'"):
        kd.compare(perceptron(), ROWS, word)


@pytest.mark.every_backend
@only_on("jax", "torch")
def test_other_backends_export_what_keras_can():
    with pytest.raises(UsageError, match="KERAS_BACKEND=tensorflow"):
        kd.compare(perceptron(), ROWS, "litert:int8")
    if keras.backend.backend() == "torch":
        kd.compare(convnet(), IMAGES, "onnx").assert_ok()


@needs_tensorflow
def test_an_export_shows_progress_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr("kerasdebug.progress.QUIET_SECONDS", 0)
    kd.compare(perceptron(), ROWS, "litert")
    assert "exporting to litert" in sys.stderr.getvalue()


@needs_tensorflow
def test_training_is_unchanged_and_each_check_exports_the_weights_of_its_step(tmp_path):
    def fit(callbacks):
        keras.utils.set_random_seed(0)
        stack = (layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(1))
        model = chain(ROWS, *stack)
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(ROWS, normal(6, 1), batch_size=3, epochs=2, verbose=0, callbacks=callbacks)
        return model.get_weights()

    watched = fit([kd.DiffCallback(tmp_path, target=["litert:int8", "onnx"], every_steps=9)])
    for ours, theirs in zip(watched, fit([]), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    timelines = kd.read(tmp_path)
    assert [list(timeline.steps) for timeline in timelines] == [[0, 4], [0, 4]]
    assert all(timeline.report(step).ok for timeline in timelines for step in (0, 4))
    assert sum(bool(timeline.report(4).by_harm) for timeline in timelines) == 1
