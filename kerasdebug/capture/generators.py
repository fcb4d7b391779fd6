"""Keeps a dry run from moving on the global generators of NumPy and Python."""

import functools
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from kerasdebug.capture.intercept import intercept_all

_NUMPY = (
    *("beta", "binomial", "choice", "normal", "permutation", "rand", "randint", "randn"),
    *("random", "random_sample", "shuffle", "standard_normal", "uniform"),
)
# Not `randint`: layers that are built in a dry run must take their real seeds from it.
_PYTHON = ("betavariate", "choice", "choices", "gauss", "random", "randrange", "sample", "uniform")
GENERATORS = [*((np.random, name) for name in _NUMPY), *((random, name) for name in _PYTHON)]


def copied_generators(on_draw: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
    """Serve this thread from copies. Winding the real ones back would race with data loaders."""

    @functools.cache
    def copy_of(module: Any) -> Any:
        if module is random:
            python = random.Random()
            python.setstate(random.getstate())
            return python
        numpy = np.random.RandomState(0)
        numpy.set_state(np.random.get_state())
        return numpy

    def draw(module: Any, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        on_draw()
        return getattr(copy_of(module), name)(*args, **kwargs)

    return intercept_all((*place, functools.partial(draw, *place)) for place in GENERATORS)
