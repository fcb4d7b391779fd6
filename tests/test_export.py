import dataclasses
import json
import re
import tracemalloc
import zipfile

import numpy as np
import pytest

import kerasdebug as kd
from kerasdebug.diff.records import LayerValues
from tests.events.synthetic import REFERENCE, TARGET, report, values, write_log

FORMS = ["out.json", "out.zip", "out.npz", "out"]


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def report_of(array):
    return dataclasses.replace(report(names="a"), values=lambda index: LayerValues(array, array))


def random_bits(shape, dtype):
    """Every kind of value: subnormal, huge, NaN and Inf among them."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    array = np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape).copy()
    if array.dtype.kind == "f" and array.size > 4:
        array.flat[:4] = [np.nan, np.inf, -np.inf, -0.0]
    return array


def test_json_is_one_list_of_both_sides_smallest_index_first(tmp_path):
    path = report({"l2_norm": "precision"}).export(tmp_path / "new" / "out.json", "4, faults,0")
    nodes = strict_json(path)
    assert [node["node"] for node in nodes] == ["0_dense", "3_l2_norm", "4_logits"]
    assert [node["verdict"] for node in nodes] == ["ok", "precision", "ok"]
    assert (nodes[1]["shape"], nodes[1]["dtype"]) == ([4, 6, 5, 3], "float16")
    assert nodes[1][str(TARGET)] == values(3).target.tolist()
    assert nodes[1][str(REFERENCE)] == values(3).reference.tolist()


def test_the_default_is_the_first_ten_layers(tmp_path):
    path = report(names="abcdefghijkl").export(tmp_path / "out.json")
    assert [node["node"][0] for node in strict_json(path)] == list("0123456789")


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    "array",
    [
        random_bits((40, 50), "f4"),
        random_bits((40, 50), "f8"),
        random_bits((3, 4, 5), "i8"),
        random_bits((70_001,), "f4"),
        random_bits((2, 1, 33_000), "f4"),
        random_bits((900, 41), "f4").T,
        np.array([[True, False]]),
        np.array(0.1, "f4"),
        np.zeros((0, 3), "f4"),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_every_format_reads_back_exactly(array, tmp_path):
    for name in FORMS:
        report_of(array).export(tmp_path / name)
    from_json = np.array(strict_json(tmp_path / "out.json")[0][str(TARGET)], object)
    assert from_json.shape == array.shape or not array.size
    text = (tmp_path / "out/target/0_a.txt").read_text()
    rows = [line.split(" ") for line in text.splitlines()]
    assert {len(row) for row in rows} <= {array.shape[-1] if array.ndim else 1}
    parse = float if array.dtype.kind == "f" else int
    with np.load(tmp_path / "out.npz") as npz:
        assert npz["0_a/target"].dtype == array.dtype
        assert npz["0_a/target"].shape == array.shape
        assert npz["0_a/target"].tobytes() == array.tobytes()
    for words in (from_json.ravel(), [word for row in rows for word in row]):
        read = np.array([parse(word) for word in words], array.dtype)
        np.testing.assert_array_equal(read, array.ravel())
        np.testing.assert_array_equal(np.signbit(read[read == 0]), np.signbit(array[array == 0]))
    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        assert archive.read("target/0_a.txt").decode() == text


def test_a_folder_has_equal_safe_names_on_both_sides(tmp_path):
    names = ["../../up", "/root", "a\\b:c", '<b>"x"</b>', "层/名", "..", "x" * 999, "a\nb", *"wxyz"]
    report(names=names).export(tmp_path / "out", "-1")
    report(names=names).export(tmp_path / "out.zip", "-1")
    files = sorted(path.name for path in (tmp_path / "out/target").iterdir())
    assert files == sorted(path.name for path in (tmp_path / "out/reference").iterdir())
    assert [int(name[:2]) for name in files] == list(range(12))
    assert all(re.fullmatch(r"\d\d_[\w-]{0,120}\.txt", name) for name in files)
    assert files[4] == "04_层-名.txt"
    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        expected = [f"{side}/{name}" for side in ("reference", "target") for name in files]
        assert sorted(archive.namelist()) == ["index.json", *expected]
    index = strict_json(tmp_path / "out/index.json")
    assert [entry["node"].partition("_")[2] for entry in index["layers"]] == names
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.zip"]


def test_an_npz_has_the_inputs_and_an_index(tmp_path):
    with np.load(report().export(tmp_path / "out.npz", 1)) as npz:
        np.testing.assert_array_equal(npz["1_relu/input0"], values(1).inputs[0])
        assert json.loads(npz["index"].item())["target"] == str(TARGET)


def test_an_export_says_when_it_leaves_out_the_culprit(tmp_path):
    with pytest.warns(kd.KerasDebugWarning, match="leaves out the culprit, 3_l2_norm"):
        report({"l2_norm": "wrong"}).export(tmp_path / "out", "0-1")
    assert "3_l2_norm" in strict_json(tmp_path / "out/index.json")["notes"][0]


def test_a_layer_without_stored_values_is_listed_with_the_option_to_store_them(tmp_path):
    write_log(tmp_path, {0: report()}, tensors="0")
    with pytest.warns(kd.KerasDebugWarning, match="No values for 1 of 2 layers"):
        stored, missing = strict_json(
            kd.read(tmp_path)[0].report(0).export(tmp_path / "a.json", "0-1")
        )
    assert (stored["example"], stored["shape"]) == (2, [1, 6, 5, 3])
    assert missing[str(TARGET)] is None
    assert 'tensors="0,1"' in missing["not_stored"]


def test_sides_that_print_alike_keep_separate_keys(tmp_path):
    [node] = strict_json(report(target=REFERENCE).export(tmp_path / "out.json", 0))
    assert node[str(REFERENCE)] != node[f"{REFERENCE} (reference)"]


@pytest.mark.parametrize(
    ("path", "index", "cause"),
    [
        ("out.csv", "0", r"\.json, \.zip or \.npz"),
        ("out.json", "5-2", "'5-2'"),
        ("out.json", "77", "from 0 to 4"),
        ("out.json", "faults", "0 faults"),
        ("used", "0", "not empty"),
        ("used/mine/out.json", "0", "Cannot write"),
        ("gs://bucket/out.json", "0", "local paths only"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(path, index, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "used").mkdir()
    (tmp_path / "used/mine").touch()
    with pytest.raises(kd.UsageError, match=cause):
        report().export(path, index)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "used"]


@pytest.mark.parametrize("name", FORMS)
def test_an_export_that_fails_halfway_leaves_nothing(name, tmp_path):
    with pytest.raises(IndexError):
        dataclasses.replace(report(), values=[values(0)].__getitem__).export(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_an_export_holds_a_few_layers_in_memory_not_all(tmp_path):
    many = report(names=map(str, range(100)), shape=(4, 10_000))
    tracemalloc.start()
    try:
        size = many.export(tmp_path / "out.npz", "-1").stat().st_size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 10
