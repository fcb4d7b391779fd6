"""Checks `describe` on real models against each format's own library, and measures its cost.

    python -m benchmarks.describe [FILE_OR_FOLDER ...]

Without arguments: ResNet50 in each format, the onnx package's models, and long graphs. With
arguments: the .onnx and .tflite files among them.
"""

import importlib.util
import os
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import onnx
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import kerasdebug as kd
from tests.structure import edges

MAX_BYTES = 30_000
SIZES = (5_000, 50_000)


def agrees(structure, path):
    """Whether the edges are those that the file's own library sees."""
    if path.suffix == ".tflite":
        return edges.by_place(structure) == edges.of_litert(path)
    model = onnx.load(path, load_external_data=False)
    return edges.ours(structure) == edges.between(set(structure.labels), edges.of_onnx(model))


def check_files(roots):
    is_right = True
    for root in map(Path, roots):
        found = [path for path in (root, *root.rglob("*")) if path.suffix in (".onnx", ".tflite")]
        structures = {path: kd.describe(path) for path in found}
        wrong = [path for path, structure in structures.items() if not agrees(structure, path)]
        nodes = sum(len(structure.nodes) for structure in structures.values())
        print(f"{root.name}: {len(found)} files, {nodes:,} nodes, {len(wrong)} disagree", *wrong)
        is_right &= bool(found) and not wrong
    return is_right


def save_everywhere(model, folder):
    """Give each file, and the edges that it should have, or None to ask its own library."""
    model.save(folder / "model.keras")
    model.save(folder / "model.h5")
    model.export(str(folder / "exported"), verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(
        str(folder / "exported"), signature_keys=["serving_default"]
    )
    (folder / "model.tflite").write_bytes(converter.convert())
    loaded = tf.saved_model.load(str(folder / "exported"))
    signature = loaded.signatures["serving_default"]
    # TensorFlow's own inlining of the exported function.
    frozen = convert_variables_to_constants_v2(signature).graph
    tf.io.write_graph(frozen, str(folder), "frozen.pb", as_text=False)
    function = tf.function(model).get_concrete_function(tf.TensorSpec(model.input.shape))
    tf.io.write_graph(function.graph.as_graph_def(add_shapes=True), str(folder), "graph.pbtxt")
    inlined = {
        tuple(name.split("PartitionedCall/")[-1] for name in edge)
        for edge in edges.of_tensorflow(frozen)
    }
    (name,) = signature.structured_input_signature[1]
    files = {
        "model.keras": edges.of_keras(model),
        "model.h5": edges.of_keras(model),
        "exported": {(f"serving_default_{a}" if a == name else a, b) for a, b in inlined},
        "frozen.pb": inlined,
        "graph.pbtxt": edges.of_tensorflow(function.graph),
        "model.tflite": None,
    }
    if importlib.util.find_spec("tf2onnx"):
        model.export(str(folder / "model.onnx"), format="onnx", verbose=False)
        files["model.onnx"] = None
    return files


def check_resnet(folder):
    model = keras.applications.ResNet50(weights=None)
    model(keras.ops.zeros((1, 224, 224, 3)))
    files = save_everywhere(model, folder)
    print(f"\nResNet50 has {len(model.layers)} layers")
    print(f"{'':14}{'lines':>6}{'bytes':>8}{'seconds':>9}{'peak MB':>9}  edges")
    is_right = True
    for name, expected in {"live": edges.of_keras(model), **files}.items():
        source = model if name == "live" else folder / name
        seconds, structure = timed(source)
        tracemalloc.start()
        kd.describe(source)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        if expected is None:
            is_same = agrees(structure, source)
        else:
            is_same = edges.ours(structure) == edges.between(set(structure.labels), expected)
        text = f"{structure}\n"
        lines, size = text.count("\n"), len(text.encode())
        verdict = "agree" if is_same else "DISAGREE"
        print(f"{name:14}{lines:6}{size:8,}{seconds:9.2f}{peak:9.1f}  {verdict}")
        is_right &= is_same and lines <= len(model.layers) + 1 and size < MAX_BYTES
    return is_right


def long_graph_def(size):
    graph = tf.compat.v1.GraphDef()
    for place in range(size):
        inputs = [f"n{place - 1}", f"n{max(place - 3, 0)}"] if place else []
        node = graph.node.add(name=f"n{place}", op="Mul" if place else "Placeholder", input=inputs)
        node.attr["T" if place else "dtype"].type = tf.float32.as_datatype_enum
    return graph


def long_onnx(size):
    nodes = [
        onnx.helper.make_node("Mul", [f"n{place - 1}", f"n{max(place - 3, 0)}"], [f"n{place}"])
        for place in range(1, size)
    ]
    ends = [[onnx.helper.make_tensor_value_info(f"n{at}", 1, [4])] for at in (0, size - 1)]
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "long", *ends))


def measure_growth(folder):
    print(f"\nSeconds to read and print {SIZES[0]:,} and {SIZES[1]:,} nodes, best of three")
    for name, build in (("GraphDef", long_graph_def), ("ONNX", long_onnx)):
        seconds = []
        for size in SIZES:
            (folder / "long").write_bytes(build(size).SerializeToString())
            seconds.append(min(timed(folder / "long")[0] for _ in range(3)))
        print(f"{name:14}{seconds[0]:6.2f}{seconds[1]:8.2f}  ratio {seconds[1] / seconds[0]:.1f}")


def timed(source):
    start = time.process_time()
    structure = kd.describe(source)
    str(structure)
    return time.process_time() - start, structure


def main():
    if sys.argv[1:]:
        return check_files(sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        measure_growth(Path(folder))
        return check_resnet(Path(folder)) & check_files([Path(onnx.__file__).parent])


if __name__ == "__main__":
    sys.exit(not main())
