"""The arguments that `compare` and `DiffCallback` share, checked before anything runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kerasdebug.arguments import positive_tolerance, whole_number
from kerasdebug.capture.calls import Call
from kerasdebug.diff.names import as_patterns, matches
from kerasdebug.errors import UsageError, nearest

LayerChoice = str | Iterable[str] | Callable[[Any], bool] | None


@dataclass(frozen=True)
class LayerFilter:
    """Globs over row names, or a predicate of the layer. Neither selects everything."""

    argument: str
    patterns: tuple[str, ...] = ()
    predicate: Callable[[Any], bool] | None = None

    @staticmethod
    def parse(choice: LayerChoice, argument: str) -> "LayerFilter | None":
        """Return the filter for the value of `argument`, or None for all layers."""
        if choice is None:
            return None
        # A layer is callable too, but no predicate.
        if callable(choice) and not hasattr(choice, "compute_output_spec"):
            return LayerFilter(argument, predicate=choice)
        return LayerFilter(argument, as_patterns(choice, argument))  # type: ignore[arg-type]

    def takes(self, row: str, operation: Any, model_name: str) -> bool:
        """Return whether it selects a row. The model's own row goes by the model's name."""
        if self.predicate is not None:
            return bool(self.predicate(operation))
        return any(matches(p, row) if row else p == model_name for p in self.patterns)

    def select(self, calls: Mapping[str, Call], model_name: str) -> set[str]:
        """Return the names of the rows that it selects."""
        return {row for row, call in calls.items() if self.takes(row, call.operation, model_name)}

    def require_matches(self, calls: Mapping[str, Call], model_name: str) -> None:
        """Raise if a pattern matches no row, or nothing is selected."""
        for pattern in self.patterns:
            if not LayerFilter(self.argument, (pattern,)).select(calls, model_name):
                raise UsageError(
                    f"{self.argument}={pattern!r} matches no layer of {model_name!r}. Nearest "
                    f"names: {nearest(pattern, filter(None, calls))}."
                )
        if not self.select(calls, model_name):
            raise UsageError(f"{self.argument}= selects no layer of {model_name!r}.")


@dataclass(frozen=True)
class Options:
    """The parsed arguments. `compare` describes each one, but for the last.

    Attributes:
        studies_faults: Whether to look for each fault's line of code, and for the wrong side.
    """

    layers: LayerFilter | None
    keep_float32: LayerFilter | None
    tolerance: float
    gradients: bool | None = None  # None follows the training mode.
    max_memory: int | None = None
    studies_faults: bool = True

    @staticmethod
    def parse(
        layers: LayerChoice,
        keep_float32: LayerChoice,
        tolerance: float,
        gradients: bool | None,
        max_memory: int | None,
    ) -> "Options":
        """Return the options, or raise a `UsageError` that names the bad one."""
        tolerance = positive_tolerance(tolerance)
        if gradients not in (None, True, False):
            raise UsageError(f"gradients={gradients!r} must be True, False or None.")
        keep = LayerFilter.parse(keep_float32, "keep_float32")
        keeps_any = keep is not None and (keep.patterns or keep.predicate)
        chosen = LayerFilter.parse(layers, "layers")
        max_memory = whole_number(max_memory, "max_memory", least=10**6)
        return Options(chosen, keep if keeps_any else None, tolerance, gradients, max_memory)

    def modes(self, training: bool, can_train: bool) -> tuple[bool, bool]:
        """Return whether a target is checked in training mode, and whether with gradients."""
        gradients = training if self.gradients is None else bool(self.gradients)
        return training and can_train, gradients and can_train
