import numpy as np
import pytest

from kerasdebug.diff.records import LayerValues
from tensorboard_plugin_kerasdebug.pictures import MAX_BARS, MAX_SIDE, describe

SHAPES = [(), (7,), (3, 1000), (5, 300, 9), (2, 150, 131, 4), (2, 3, 4, 5, 6), (1, 1, 1, 1)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("channel_axis", [-1, 1])
@pytest.mark.parametrize("channel", [None, "all", "planted"])
@pytest.mark.parametrize("planted", [50.0, np.nan])
def test_one_bad_element_survives_pooling_with_its_index(shape, channel_axis, channel, planted):
    random = np.random.default_rng(0)
    reference = np.array(random.normal(size=shape), np.float32)
    target = np.array(reference + random.normal(size=shape) / 100, np.float32)
    where = tuple(int(random.integers(size)) for size in shape)
    target[where] = planted
    where = where or (0,)
    its_channel = where[channel_axis if len(where) > 1 else -1]
    values = LayerValues(reference, target, channel_axis=channel_axis)
    found = describe(values, its_channel if channel == "planted" else channel)

    picture, bars = found["picture"], found["bars"]
    index = tuple(axis.astype(int) for axis in picture["index"])
    assert max(picture["size"]) <= MAX_SIDE
    assert where in zip(*(axis.ravel() for axis in index), strict=True)
    np.testing.assert_array_equal(picture["reference"], np.atleast_1d(reference)[index])
    np.testing.assert_array_equal(picture["target"], np.atleast_1d(target)[index])
    assert tuple(axis[0] for axis in found["worst"]["index"]) == where
    assert len(bars["error"]) <= MAX_BARS
    assert bars["channel"][bars["error"].argmax()] == its_channel


def test_the_error_per_channel_is_the_rms_difference():
    reference, target = np.random.default_rng(0).normal(size=(2, 4, 3, 5, 6))
    bars = describe(LayerValues(reference, target, channel_axis=1), None)["bars"]
    np.testing.assert_allclose(bars["error"], np.mean((target - reference) ** 2, (0, 2, 3)) ** 0.5)


def test_matching_nan_and_inf_are_no_difference():
    both = np.array([[np.nan, np.inf, 1.0]])
    found = describe(LayerValues(both, both), None)
    assert found["picture"]["difference"].tolist() == [[0, 0, 0]]
    assert found["worst"]["target"].size == 0


@pytest.mark.parametrize(
    ("reference", "target", "message"),
    [
        (np.zeros((2, 3)), np.zeros((2, 4)), "(2, 3) and (2, 4)"),
        (np.zeros((0, 3)), np.zeros((0, 3)), "no real numbers"),
        (np.zeros(2, complex), np.zeros(2, complex), "no real numbers"),
    ],
)
def test_what_cannot_be_drawn_gives_a_message(reference, target, message):
    assert message in describe(LayerValues(reference, target), None)["message"]
