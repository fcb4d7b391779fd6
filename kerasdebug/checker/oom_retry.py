"""Checks fewer examples when the whole batch doesn't fit in memory."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras

from kerasdebug.diff.report import Report
from kerasdebug.errors import is_out_of_memory
from kerasdebug.text import count


def first_examples(batch: Any, number: int | None) -> Any:
    """Return a batch cut to its first examples, or whole if `number` is None."""

    def first(leaf: Any) -> Any:
        return leaf[:number] if len(getattr(leaf, "shape", ())) else leaf

    return batch if number is None else keras.tree.map_structure(first, batch)


class OutOfMemoryRetry:
    """Halves a batch until its check fits, and starts from that size the next time.

    Attributes:
        shortfall: The last report's `note`, if its check took fewer examples.
    """

    def __init__(self) -> None:
        self.shortfall = ""
        self._most: int | None = None

    def check(self, check: Callable[[Any], Report], batch: Any) -> Report:
        """Return `check(batch)`, with a `note` if that took fewer examples."""
        shapes = (list(getattr(leaf, "shape", ())) for leaf in keras.tree.flatten(batch))
        whole = next((int(shape[0]) for shape in shapes if shape), 1)
        while True:
            size = min(whole, self._most or whole)
            try:
                report = check(first_examples(batch, size if size < whole else None))
                break
            except Exception as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            self._most = size // 2
            gc.collect()  # The traceback held the failed pass's tensors.
        part = f"the first {count(size, 'example')} of {whole:,}"
        self.shortfall = f"Memory ran out, so only {part} could be checked." if size < whole else ""
        return replace(report, note=self.shortfall) if self.shortfall else report
