import keras
import pytest
from keras import layers


def residual(filters=4, extra=False):
    image = keras.Input((8, 8, 3), name="image")
    stem = layers.Conv2D(filters, 3, padding="same", name="stem")(image)
    hidden = layers.BatchNormalization(name="block_norm")(stem)
    hidden = layers.Conv2D(filters, 1, activation="relu", name="block_conv")(hidden)
    hidden = layers.Dropout(0.5)(hidden) if extra else hidden
    hidden = layers.Add(name="block_add")([stem, hidden])
    hidden = layers.GlobalAveragePooling2D()(hidden)
    return keras.Model(image, layers.Dense(2, name="head")(hidden), name="residual")


@pytest.fixture(scope="session")
def model():
    return residual()


@pytest.fixture(scope="session")
def saved(model, tmp_path_factory):
    """A folder with one small model in each format."""
    import onnx
    import tensorflow as tf

    folder = tmp_path_factory.mktemp("saved")
    model.save(folder / "model.keras")
    model.save(folder / "model.h5")
    model.save_weights(folder / "model.weights.h5")
    model.export(str(folder / "exported"), verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(
        str(folder / "exported"), signature_keys=["serving_default"]
    )
    (folder / "model.tflite").write_bytes(converter.convert())
    function = tf.function(model).get_concrete_function(tf.TensorSpec((None, 8, 8, 3)))
    for name in ("graph.pb", "graph.pbtxt"):
        tf.io.write_graph(function.graph, str(folder), name, as_text=name.endswith("txt"))
    text = """
        <ir_version: 8, opset_import: ["" : 17]>
        branching (float[N, 4] x, bool flag) => (float[N, 2, 2] y)
        <float[4] gain = {0.125, 0.25, 0.5, 0.75}, int64[3] shape = {-1, 2, 2}> {
            scaled = Mul(x, gain)
            bent = LeakyRelu<alpha = 0.5>(scaled)
            chosen = If(flag) <
                then_branch = yes () => (float[N, 4] a) { a = Neg(bent) },
                else_branch = no () => (float[N, 4] b) { b = Abs(x) }
            >
            y = Reshape(chosen, shape)
        }
    """
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    return folder
