"""Keeps a dry run from moving on the global generators of NumPy and Python."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kerasdebug.capture.intercept import intercept

_NUMPY = (
    *("beta", "binomial", "choice", "normal", "permutation", "rand", "randint", "randn"),
    *("random", "random_sample", "shuffle", "standard_normal", "uniform"),
)
# Not `randint`: layers that are built in a dry run must take their real seeds from it.
_PYTHON = ("betavariate", "choice", "choices", "gauss", "random", "randrange", "sample", "uniform")


@contextlib.contextmanager
def copied_generators(on_draw: Callable[[], None] = lambda: None) -> Iterator[None]:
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

    with contextlib.ExitStack() as undo:
        for module, names in ((np.random, _NUMPY), (random, _PYTHON)):
            for name in names:
                undo.enter_context(intercept(module, name, functools.partial(draw, module, name)))
        yield
