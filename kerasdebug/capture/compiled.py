"""Compiles a watched run once for each set of shapes, and keeps what its watcher saw."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kerasdebug.capture.backend import Backend, FlatFunction, dtype_of
from kerasdebug.capture.calls import Call, Tensor

Tensors = Mapping[Any, Tensor]
Result = tuple[Mapping[str, Call], Sequence[Tensors]]
Run = Callable[..., Result]

# Each batch shape takes about six, and several times that when its passes are split.
_KEPT_RUNS = 256


@dataclass
class _CompiledRun:
    keys: list[list[Any]]  # Those of each part, in the order of the function's arguments.
    run: Run | None = None  # Only while it is called, since it holds that call's tensors.
    function: FlatFunction | None = None
    calls: Mapping[str, Call] = field(default_factory=dict)
    positions: list[dict[Any, int]] = field(default_factory=list)


class CompiledRuns:
    """The most recently used traces."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._compiled_runs: dict[Hashable, _CompiledRun] = {}

    def call(self, run: Run, parts: Sequence[Tensors], execution: str, key: Hashable) -> Result:
        """Give `run(*parts)`, compiled. `key` stands for all else that `run` depends on."""
        layout = [{(k, tuple(v.shape), dtype_of(v)) for k, v in part.items()} for part in parts]
        key = (key, execution, tuple(map(frozenset, layout)))
        compiled = self._compiled_runs.pop(key, None) or self._compile(
            [[*part] for part in parts], execution
        )
        assert compiled.function is not None
        compiled.run = run
        try:
            in_order = zip(parts, compiled.keys, strict=True)
            outputs = compiled.function([part[k] for part, keys in in_order for k in keys])
        finally:
            compiled.run = None
        self._compiled_runs[key] = compiled
        if len(self._compiled_runs) > _KEPT_RUNS:
            del self._compiled_runs[next(iter(self._compiled_runs))]
        return compiled.calls, [
            {k: outputs[at] for k, at in part.items()} for part in compiled.positions
        ]

    def _compile(self, keys: list[list[Any]], execution: str) -> _CompiledRun:
        compiled = _CompiledRun(keys)

        def flat_run(tensors: list[Tensor]) -> list[Tensor]:
            assert compiled.run is not None
            rest = iter(tensors)
            compiled.calls, results = compiled.run(
                *({k: next(rest) for k in part} for part in keys)
            )
            distinct = {id(value): value for part in results for value in part.values()}
            order = {key: position for position, key in enumerate(distinct)}
            compiled.positions = [{k: order[id(v)] for k, v in part.items()} for part in results]
            return list(distinct.values())

        compiled.function = self._backend.compile(flat_run, execution)
        return compiled
