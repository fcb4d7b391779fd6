"""Each array of `--inputs` reaches the input that it was meant for, or the file is refused."""

import keras
import numpy as np
import pytest

import kerasdebug as kd
from kerasdebug.checker import compare as comparing
from kerasdebug.cli.main import main

USER, ITEM, WIDE = (np.full((2, size), n, "float32") for n, size in enumerate((3, 3, 5)))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Return a function that runs the command, and returns the model's batch or the error."""
    batches, compare = [], kd.compare

    def note(model, x, *args, **kwargs):
        batches.append(keras.tree.map_structure(np.ndarray.tolist, x))
        return compare(model, x, *args, **kwargs)

    def run(inputs, *arrays, **named):
        joined = keras.layers.Concatenate()(keras.tree.flatten(inputs))
        keras.Model(inputs, joined).save(tmp_path / "model.keras")
        np.savez(tmp_path / "batch.npz", *arrays, **named)
        files = [str(tmp_path / "model.keras"), "--inputs", str(tmp_path / "batch.npz")]
        code = main(["compare", *files, "--target", "mixed_float16"])
        assert code == (0 if batches else 2)
        return batches.pop() if batches else capsys.readouterr().err

    monkeypatch.setattr(comparing, "compare", note)
    return run


def user_and_item(user=None, item=None, item_size=3):
    return {"user": keras.Input((3,), name=user), "item": keras.Input((item_size,), name=item)}


@pytest.mark.parametrize("names", [(None, None), ("a", "b"), ("item", "user")])
def test_a_dicts_keys_name_the_arrays_whatever_its_inputs_are_called(run, names):
    batch = run(user_and_item(*names), user=USER, item=ITEM)
    assert batch == {"user": USER.tolist(), "item": ITEM.tolist()}


def test_the_inputs_own_names_serve_too(run):
    assert run(user_and_item("a", "b"), a=USER, b=ITEM) == {
        "user": USER.tolist(),
        "item": ITEM.tolist(),
    }


def test_a_missing_array_is_asked_for_by_its_key(run):
    error = run(user_and_item(), user=USER, product=ITEM)
    assert "no array named 'item'. The model's inputs are item, user;" in error


def test_unnamed_arrays_that_could_be_swapped_are_refused_for_a_dict(run):
    assert "numpy.savez(file, item=..., user=...)" in run(user_and_item(), USER, ITEM)


@pytest.mark.parametrize("arrays", [(USER, WIDE), (WIDE, USER)])
def test_unnamed_arrays_go_into_a_dict_where_their_shapes_leave_no_choice(run, arrays):
    batch = run(user_and_item(item_size=5), *arrays)
    assert batch == {"user": USER.tolist(), "item": WIDE.tolist()}


def test_unnamed_arrays_go_into_a_list_in_their_order(run):
    assert run(list(user_and_item("z", "a").values()), USER, ITEM) == [USER.tolist(), ITEM.tolist()]
