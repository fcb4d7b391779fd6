"""`cure` for float16 and bfloat16."""

import re

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from benchmarks import cases
from kerasdebug.curing import trials
from tests.curing.support import assert_cured_by_the_fewest, error_of
from tests.support import (
    Block,
    OverflowsInFloat16,
    chain,
    normal,
    only_on,
    policy,
    run_python,
    to_numpy,
)

LONG = normal(8, 6, scale=300)
YEARS = normal(64, 6, scale=12) + 2000


def normalizing():
    stack = layers.Dense(16, name="a"), layers.UnitNormalization(name="norm")
    return chain(LONG, *stack, layers.Dense(4, name="b"))


@pytest.fixture(scope="module")
def cured():
    return kd.cure(normalizing(), LONG, "mixed_float16")


@pytest.mark.every_backend
def test_the_file_is_mixed_and_the_model_is_left_as_it_was(tmp_path):
    model = normalizing()
    config, weights, expected = model.get_config(), model.get_weights(), to_numpy(model(LONG))
    cure = kd.cure(model, LONG, "mixed_float16")
    assert cure.keep_float32 == ["norm"]
    loaded = keras.saving.load_model(cure.save(tmp_path / "new folder" / "cured.keras"))
    dtypes = [layer.compute_dtype for layer in loaded.layers[1:]]
    assert dtypes == ["float16", "float32", "float16"]
    assert error_of(to_numpy(loaded(LONG)), expected) < 0.002 < 0.5 < cure.before.output_error
    assert model.get_config() == config
    assert all(map(np.array_equal, model.get_weights(), weights))
    assert np.array_equal(to_numpy(model(LONG)), expected)
    assert keras.config.dtype_policy().name == "float32"


@pytest.mark.every_backend
def test_the_layer_that_feeds_the_culprit_is_kept_in_its_place():
    model, x = cases.bf16_float_token_ids()
    cure = kd.cure(model, x, "mixed_bfloat16")
    assert cure.keep_float32 == [model.layers[1].name]
    assert_cured_by_the_fewest(cure, model, x, "mixed_bfloat16")


@pytest.mark.slow
def test_the_file_runs_in_a_process_without_kerasdebug(cured, tmp_path):
    np.save(tmp_path / "x.npy", LONG)
    code = """
        import sys, keras, numpy as np
        found = keras.saving.load_model(sys.argv[1]).predict(np.load(sys.argv[2]), verbose=0)
        assert found.dtype == "float16" and "kerasdebug" not in sys.modules
        np.save(sys.argv[2], found)
    """
    run_python(code, cured.save(tmp_path / "cured.keras"), tmp_path / "x.npy")
    assert error_of(np.load(tmp_path / "x.npy"), normalizing()(LONG)) < 0.002


def test_it_prints_the_lines_to_change_and_the_figures(cured):
    text = str(cured)
    assert text.startswith("Keep 1 layer in float32")
    assert 'UnitNormalization(..., name="norm", dtype="float32")' in text
    size = 4 * normalizing().count_params()
    assert f"before  1 fault, {size} bytes, output error 100%" in text
    assert f"after   0 faults, {size} bytes, output error 0.0" in text
    assert "Only inference was checked" in " ".join(text.split())


def test_following_the_lines_cures_a_sequential_model():
    def years(**settings):
        norm = layers.Normalization(mean=2000.0, variance=144.0, name="norm", **settings)
        return keras.Sequential([keras.Input((6,)), norm, layers.Dense(8, "tanh")])

    original = years()
    *_, constructor, last = kd.cure(original, YEARS, "mixed_bfloat16").changes
    assert constructor == 'Normalization(..., name="norm", dtype="float32")'
    with policy("mixed_bfloat16"):
        model = years(dtype="float32")
    model.set_weights(original.get_weights())
    exec(last, {"model": model})
    assert model.layers[-1].compute_dtype == "bfloat16"
    assert error_of(to_numpy(model(YEARS)), original(YEARS)) < 0.01


def test_a_plain_operation_is_cured_by_the_layer_that_feeds_it():
    def wire(inputs):
        hidden = layers.Dense(16, name="a")(inputs)
        return layers.Dense(4)(hidden / ops.sqrt(ops.sum(hidden * hidden, -1, keepdims=True)))

    model, x = cases.wired(LONG, wire)
    cure = kd.cure(model, x, "mixed_float16")
    assert cure.keep_float32 == ["a"]
    assert cure.report.ok


def test_a_layer_that_a_nested_model_shares_is_kept_once(tmp_path):
    def wire(inputs):
        norm = layers.UnitNormalization(name="norm")
        inner = keras.Sequential([layers.Dense(16), norm], name="inner")
        return layers.Dense(4)(layers.Add()([inner(inputs), norm(layers.Dense(16)(inputs))]))

    model, x = cases.wired(LONG, wire)
    cure = kd.cure(model, x, "mixed_float16")
    assert (cure.before.faults, len(cure.keep_float32)) == (2, 1)
    loaded = keras.saving.load_model(cure.save(tmp_path / "cured.keras"))
    assert error_of(to_numpy(loaded(x)), model(x)) < 0.002


def test_a_stock_layer_is_kept_whole_since_it_sets_its_sublayers_dtypes(tmp_path):
    def wire(inputs):
        attention = layers.MultiHeadAttention(1, 4, name="attention")
        return layers.Dense(2)(layers.LayerNormalization()(attention(inputs, inputs)))

    model, x = cases.wired(normal(2, 3, 4, scale=1e5), wire)
    cure = kd.cure(model, x, "mixed_float16")
    assert "attention" in cure.keep_float32
    assert not [name for name in cure.keep_float32 if "/" in name]
    loaded = keras.saving.load_model(cure.save(tmp_path / "cured.keras"))
    assert error_of(to_numpy(loaded(x)), model(x)) < 0.01


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [layers.Dense(16), layers.UnitNormalization(name="norm"), layers.Dense(4)]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def without_config():
    block = Block(OverflowsInFloat16(), name="block")
    return chain(LONG, layers.Rescaling(1e-3), block, layers.Dense(2))


@pytest.mark.parametrize(
    ("build", "why"), [(Subclassed, "dtype=self.dtype_policy"), (without_config, "get_config")]
)
def test_a_cure_that_no_file_can_hold_is_given_as_lines_only(build, why, tmp_path):
    model = build()
    cure = kd.cure(model, LONG, "mixed_float16")
    assert_cured_by_the_fewest(cure, model, LONG, "mixed_float16")
    assert "There is no file to save" in str(cure)
    with pytest.raises(kd.UsageError, match=why):
        cure.save(tmp_path / "cured.keras")
    assert not list(tmp_path.iterdir())


def test_the_file_is_judged_as_a_new_process_would_load_it():
    with policy("mixed_float16"):
        cure = kd.cure(Subclassed(), LONG, "mixed_float16")
        assert keras.config.dtype_policy().name == "mixed_float16"
    assert "in float32 and not in mixed_float16" in cure.notes[0]


def test_the_file_states_the_dtypes_that_it_loads_with(tmp_path):
    path = kd.cure(normalizing(), LONG, "mixed_float16").save(tmp_path / "cured.keras")
    rows = str(kd.describe(path)).splitlines()[-3:]
    assert [re.search(r"float\d+", row)[0] for row in rows] == ["float16", "float32", "float16"]


def test_a_model_in_16_bits_is_told_how_the_cure_differs_from_its_own_dtypes():
    with policy("mixed_float16"):
        stack = layers.Dense(16), layers.UnitNormalization(name="norm", dtype="float32")
        model = chain(LONG, *stack, layers.Dense(4, "softmax", name="head", dtype="float32"))
    notes = " ".join(kd.cure(model, LONG, "mixed_float16").notes)
    assert "already has this cure" in notes
    assert "1 other layer in float32 (head)" in notes
    assert "Your model" not in " ".join(kd.cure(normalizing(), LONG, "mixed_float16").notes)


def test_pure_float16_stores_all_but_the_kept_layer_in_16_bits(tmp_path):
    model, x = cases.f16_large_variance()
    cure = kd.cure(model, x, "float16")
    loaded = keras.saving.load_model(cure.save(tmp_path / "cured.keras"))
    assert [layer.variable_dtype for layer in loaded.layers[1:]] == [
        "float16",
        "float32",
        "float16",
    ]
    assert cure.after.size == sum(weight.nbytes for weight in loaded.get_weights())


def test_labels_cure_the_gradients_too():
    model, x = cases.f16_unit_norm_grad()
    model.compile("sgd", "mse")
    assert kd.cure(model, x, "mixed_float16").keep_float32 == []
    cure = kd.cure(model, x, "mixed_float16", y=normal(8, 4))
    assert cure.keep_float32 == ["culprit"]
    assert cure.report.ok
    assert {row.part for row in cure.report.rows} == {"layer", "loss", "update"}
    assert int(model.optimizer.iterations) == 0


def test_a_healthy_model_needs_no_cure_and_is_saved_all_the_same(tmp_path):
    cure = kd.cure(normalizing(), LONG / 300, "mixed_float16")
    assert (cure.keep_float32, cure.report.ok, cure.checks) == ([], True, 1)
    assert str(cure).startswith("No cure is needed")
    loaded = keras.saving.load_model(cure.save(tmp_path / "cured.keras"))
    assert {layer.compute_dtype for layer in loaded.layers[1:]} == {"float16"}


def test_a_model_that_needs_float32_throughout_has_no_cure(tmp_path):
    cure = kd.cure(chain(LONG, layers.UnitNormalization(name="norm")), LONG, "mixed_float16")
    assert "passes only with every layer in float32" in cure.summary
    assert (cure.keep_float32, cure.report.culprit.name) == ([], "norm")
    with pytest.raises(kd.UsageError, match="Nothing to save"):
        cure.save(tmp_path / "cured.keras")


def test_a_model_that_cannot_be_checked_gets_no_cure():
    generator = np.random.default_rng(0)  # It can't be wound back, so the two sides differ.
    noise = layers.Lambda(lambda x: x + ops.cast(generator.normal(size=6), x.dtype), (6,))
    cure = kd.cure(chain(LONG, noise), LONG / 300, "mixed_float16")
    assert "There is no fault to start from" in cure.summary
    assert (cure.checks, cure.report.ok) == (1, False)


@pytest.mark.slow
@only_on("tensorflow")
def test_a_fault_that_stays_in_float32_is_not_put_down_to_precision():
    cure = kd.cure(*cases.xla_global_max_nan(), "xla+mixed_float16")
    assert "Precision is not the cause" in cure.summary
    assert "xla+float32 too. culprit" in cure.summary
    assert (cure.keep_float32, cure.report.ok) == ([], False)


@pytest.mark.parametrize(
    "target", ["xla", "float64", "litert:dynamic", "again+float16", "model.tflite", None]
)
def test_a_target_that_no_kept_layer_could_change_is_refused(target):
    with pytest.raises(kd.UsageError, match="must be 'litert:int8' or name a 16-bit precision"):
        kd.cure(normalizing(), LONG, target)


def test_a_failed_save_leaves_the_old_file(cured, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "cured.keras"
    path.write_text("the old model")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(kd.UsageError, match="No space left"):
        cured.save(path)
    with pytest.raises(kd.UsageError, match=r"must end in \.keras"):
        cured.save(tmp_path / "cured.tflite")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["the old model"]


@pytest.mark.parametrize(("patience", "lines"), [(0, 2), (3600, 0)])
def test_only_a_long_search_leaves_a_line_for_each_check(patience, lines, monkeypatch, capsys):
    monkeypatch.setattr(trials, "_LONG_SECONDS", patience)
    kd.cure(normalizing(), LONG, "mixed_float16")
    out, err = capsys.readouterr()
    assert (out, err.count("kerasdebug: cure, check")) == ("", lines)
    assert not lines or "check 2, with 1 layer in float32: passes" in err
