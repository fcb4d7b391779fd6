"""A recording from one process is verified in another, on another backend or another Keras."""

import sys
from pathlib import Path

import keras
import pytest

from tests.recording import support
from tests.support import IS_OLDEST_KERAS, only_on

pytestmark = [pytest.mark.slow, only_on("tensorflow")]

OLDEST_KERAS = Path(sys.prefix) / "oldest-keras"  # `make test` installs it there.


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mine")
    support.record_stock_models(folder)
    return folder


def both_ways(mine, theirs, **where):
    verified_there = support.run_elsewhere(support.exchange, mine, theirs, **where)
    return verified_there, support.verify_stock_models(theirs)


def assert_whole_steps_agree(found):
    for name in ("convnet", "sequence"):
        assert (found[name]["ok"], found[name]["unchecked"]) == (True, []), found[name]
        assert found[name]["has_gradients"]
    assert found["convnet"]["parts"] == ["layer", "loss", "metric", "state", "update"]


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_healthy_models_agree_across_backends(mine, tmp_path, backend):
    there, here = both_ways(mine, tmp_path, backend=backend)
    for found, (was, now) in ((there, ("tensorflow", backend)), (here, (backend, "tensorflow"))):
        assert_whole_steps_agree(found)
        # In the oldest Keras, TensorFlow's rot90 really is wrong.
        assert found["turning"]["faults"] == (["turn"] if IS_OLDEST_KERAS else [])
        assert found["turning"]["ok"] != IS_OLDEST_KERAS
        difference = found["convnet"]["differences"][0]
        assert difference.startswith(f"backend was {was} ")
        assert f"and is {now} " in difference


@pytest.mark.skipif(IS_OLDEST_KERAS, reason="this is the oldest Keras")
def test_across_versions_only_the_old_rot90_is_named(mine, tmp_path):
    there, here = both_ways(mine, tmp_path, keras_folder=OLDEST_KERAS)
    for found in (there, here):
        assert_whole_steps_agree(found)
        assert (found["turning"]["faults"], found["turning"]["unchecked"]) == (["turn"], [])
    assert there["convnet"]["differences"] == [f"Keras was {keras.__version__} and is 3.10.0"]
