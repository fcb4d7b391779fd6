"""Files as people really have them, through the command."""

import contextlib
import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasdebug as kd
from kerasdebug.cli.main import main
from kerasdebug.structure import keras_files
from tests.structure.conftest import residual
from tests.support import run_python

FILES = [
    "model.keras",
    "model.h5",
    "model.tflite",
    "model.onnx",
    "graph.pb",
    "graph.pbtxt",
    "exported/saved_model.pb",
]


def refusal(path, capsys):
    assert main(["describe", str(path)]) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    return printed.err.partition("can't be described")[2]


@pytest.mark.parametrize("name", FILES)
def test_the_content_decides_the_format(name, saved, tmp_path):
    shutil.copy(saved / name, tmp_path / "model.txt")
    assert kd.describe(tmp_path / "model.txt") == kd.describe(saved / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_pbtxt_reads_the_same_however_it_was_saved(encoding, saved, tmp_path):
    text = "# Größe\n" + (saved / "graph.pbtxt").read_text()
    (tmp_path / "graph.pbtxt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert kd.describe(tmp_path / "graph.pbtxt") == kd.describe(saved / "graph.pb")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-32"),
        lambda text: f"\ufeff{text}".encode("utf-32-be"),
        lambda text: f"\ufeff{text}".encode("utf-8-sig"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\r\n").encode(),
        lambda text: f"{text}\x1a\0\0".encode(),
    ],
)
def test_a_pbtxt_from_an_unusual_editor_reads_the_same(save, saved, tmp_path):
    (tmp_path / "graph.pbtxt").write_bytes(save("# Größe\n" + (saved / "graph.pbtxt").read_text()))
    assert kd.describe(tmp_path / "graph.pbtxt") == kd.describe(saved / "graph.pb")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("share", [0.31, 0.93])
def test_a_cut_file_is_called_that(name, share, saved, tmp_path, capsys):
    data = (saved / name).read_bytes()
    (tmp_path / "model").write_bytes(data[: int(len(data) * share)])
    assert "cut short" in refusal(tmp_path / "model", capsys)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"\xef\xbb\xbf\r\n", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\nsome notes", "it is no Keras model"),
        (pickle.dumps([1]), "pickle"),
        (b'{"model_type": "bert"}', "not the config of a Keras model"),
        (b'{"a":' + b"[" * 10**5, "nested too deeply"),
        (b'node { name: "a" op: "Neg" input: "b" }', "needs 'b'"),
    ],
    ids=range(9),
)
def test_what_is_no_model_is_named(content, cause, tmp_path, capsys):
    (tmp_path / "model.pb").write_bytes(content)
    assert cause in refusal(tmp_path / "model.pb", capsys)


def test_weights_alone_are_called_that(saved, tmp_path, capsys):
    np.savez(tmp_path / "weights.npz", np.ones(2))
    variables = saved / "exported/variables"
    for path in (
        saved / "model.weights.h5",
        tmp_path / "weights.npz",
        variables,
        *variables.iterdir(),
    ):
        assert "weights only" in refusal(path, capsys)
    assert "no such file" in refusal(tmp_path / "absent", capsys)


def test_an_archive_is_not_unpacked_past_the_limit(tmp_path, capsys):
    with zipfile.ZipFile(tmp_path / "model.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", "")
        archive.getinfo("model.weights.h5").file_size = keras_files.MAX_UNPACKED_BYTES
    assert "past the limit of 1,024 MiB" in refusal(tmp_path / "model.keras", capsys)


@pytest.mark.parametrize("name", ["model.tflite", "model.onnx", "graph.pb"])
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(damage=st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_file_gives_a_sound_graph_or_a_usage_error(name, saved, damage):
    data = bytearray((saved / name).read_bytes())
    for share, byte in damage:
        data[int(share * len(data))] = byte
    (saved / "damaged").unlink(missing_ok=True)
    (saved / "damaged").write_bytes(data)
    with contextlib.suppress(kd.UsageError):
        structure = kd.describe(saved / "damaged")
        text = str(structure)
        header = 1 + len(structure.notes) + ("\n# Long names are shortened." in text)
        assert len(text.split("\n")) == header + len(structure.adjacency)


def test_two_models_differ_only_in_structure(saved, tmp_path, capsys):
    residual().save(tmp_path / "twin.keras")
    residual(extra=True).save(tmp_path / "longer.keras")
    assert main(["describe", str(saved / "model.h5"), str(tmp_path / "twin.keras")]) == 0
    assert "the same structure" in capsys.readouterr().out
    assert (
        main(["describe", str(saved / "model.h5"), str(tmp_path / "longer.keras"), "--json"]) == 1
    )
    added, rewired = json.loads(capsys.readouterr().out)["differences"]
    assert (added["first"], added["text"][:3]) == (None, "+ 3")
    assert rewired["text"].endswith(f"inputs stem, block_conv -> stem, {added['second']}")


def test_another_process_prints_the_same_without_tensorflow(saved):
    code = """
        import sys
        from kerasdebug.cli.main import main
        for path in sys.argv[1:]:
            main(["describe", path])
        assert not {"keras", "tensorflow"} & sys.modules.keys()
    """
    paths = [saved / "model.onnx", saved / "model.tflite"]
    assert run_python(code, *paths).stdout == "".join(f"{kd.describe(path)}\n" for path in paths)
