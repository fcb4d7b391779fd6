"""Settings that must be made before a backend is imported, and the seeds of every test."""

import gc
import os
import random
import tempfile
from collections import Counter
from importlib.metadata import version

import numpy as np
import pytest

from tests import stand_ins

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Many tests compile one small program again. JAX 0.4.38 corrupts weights when it loads a training
# step from this cache on a CPU, in a plain `fit` too. Every process of a run inherits the folder,
# which goes when the first one ends.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ and not version("jax").startswith("0.4."):
    _programs = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _programs.name
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
if stand_ins.IS_ON:
    stand_ins.install()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no core is left with a long one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path not in slow, -sizes[item.path], item.path))


def pytest_collection_finish():
    """Every full garbage collection would otherwise walk all that the backends have imported."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def same_draws_in_every_run():
    """Keras seeds initializers and random layers from Python's generator, unless given a seed."""
    random.seed(0)
    np.random.seed(0)
