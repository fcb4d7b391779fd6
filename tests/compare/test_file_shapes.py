"""A model file whose output has another shape than the model's."""

import pytest
from keras import layers

import kerasdebug as kd
from tests.compare.test_runtimes import to_litert
from tests.support import chain, normal, only_on

pytestmark = only_on("tensorflow")
X = normal(8, 6)


def model_of(*shape, gain=1):
    units = shape[0] * shape[-1]
    stack = [layers.Dense(5), layers.Dense(units), layers.Reshape(shape)]
    model = chain(X, *stack)
    model.set_weights([gain * weight for weight in model.get_weights()])
    model(X)
    return model


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
@pytest.mark.parametrize(
    ("shape", "gain"),
    [((2, 6), 1), ((4, 3), 1), ((3, 5), 1), ((3, 5), 2), ((2, 6), 2)],
    ids=["as many values", "transposed", "more values", "other weights", "both"],
)
def test_the_first_fault_gives_both_shapes(suffix, shape, gain, tmp_path):
    path, other = tmp_path / f"other{suffix}", model_of(*shape, gain=gain)
    if suffix == ".onnx":
        other.export(path, format="onnx", verbose=False)
    else:
        to_litert(other, [X.shape], path)
    report = kd.compare(model_of(3, 4), X, path)
    assert str((8, *shape)) in report.culprit.cause
    assert "(8, 3, 4)" in report.culprit.cause


def test_a_keras_file_is_refused_with_both_shapes(tmp_path):
    model_of(4, 3).save(tmp_path / "other.keras")
    with pytest.raises(kd.UsageError, match=r"\(8, 3, 4\).*\(8, 4, 3\)"):
        kd.compare(model_of(3, 4), X, tmp_path / "other.keras")
