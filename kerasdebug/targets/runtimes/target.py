"""A runtime word or a converted model's file, as one side of a comparison."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Plan, Trace
from kerasdebug.capture.subject import Subject
from kerasdebug.diff.judging.arithmetic import Arithmetic
from kerasdebug.diff.records import Side
from kerasdebug.errors import UsageError, is_out_of_memory
from kerasdebug.progress import progress
from kerasdebug.targets.hardware import processor_name
from kerasdebug.targets.protocol import Target
from kerasdebug.targets.runtimes.anchors import Anchors
from kerasdebug.targets.runtimes.export import export, input_names, require_exporter, require_room
from kerasdebug.targets.runtimes.likeness import Tensors
from kerasdebug.targets.runtimes.litert import CALIBRATED
from kerasdebug.targets.runtimes.matching import match
from kerasdebug.targets.runtimes.pairing import KerasPass, Pairing
from kerasdebug.targets.runtimes.ports import arrangements, closest_outputs, pair_outputs, run_batch
from kerasdebug.targets.runtimes.program import Program, coarsest
from kerasdebug.targets.runtimes.quiet import quiet
from kerasdebug.targets.runtimes.rejection import located_reason, reason
from kerasdebug.targets.runtimes.rows import converted_calls
from kerasdebug.targets.runtimes.table import runtime_of
from kerasdebug.targets.words import RUNTIMES
from kerasdebug.version import __version__


@dataclass(frozen=True)
class _Converted:
    """One subject on the runtime: its run with every tensor watched, and with none."""

    program: Program
    inputs: Sequence[Array]
    untouched: Mapping[int, Array]
    pairing: Pairing


class RuntimeTarget(Target):
    """Runs the whole converted model, and reads the tensors that stand for Keras layers.

    Args:
        backend: The running backend.
        model: The Keras model.
        engine: A runtime word, for which each subject is exported anew, or a file's path.
        probe: The model in local eager float32.
        kept: The `id` of each layer and plain operation that `litert:int8` leaves in float32.
        exports_again: Whether a fault is tried again in float32, which takes a second export.

    Attributes:
        exported: For a word, the bytes of the last export.
    """

    takes_feeds = False

    def __init__(
        self,
        backend: Backend,
        model: Any,
        engine: str,
        probe: Target,
        kept: frozenset[int] = frozenset(),
        exports_again: bool = True,
    ) -> None:
        self.exported, self._exports_again = b"", exports_again
        self._kept = kept if engine == CALIBRATED else frozenset()
        self._backend, self._model, self._engine, self._probe = backend, model, engine, probe
        self._file = None if engine in RUNTIMES else Path(engine)
        self._runtime = runtime_of(engine)
        self._program: Program | None = None
        self._last: _Converted | None = None
        self._is_exact = False
        self._exact: RuntimeTarget | None = None
        try:
            with quiet():
                self._runtime.libraries()
                if self._file is None:
                    require_room(model, engine)
                    require_exporter(backend, engine)
        except UsageError as error:
            raise UsageError(f"target={engine!r} can't be used: {error}") from error
        if self._file is not None:
            with self._explained(f"{self._runtime.title} doesn't load {engine}"):
                self._program = self._load(self._file)

    @property
    def side(self) -> Side:
        details, versions = [], {"keras": keras.__version__, "kerasdebug": __version__}
        if program := self._program:
            precision = coarsest(node.precision for node in program.nodes)
            if self._file is not None:
                details += [self._file.name, precision]
            elif self._kept:
                details.append("some layers in float32")
            elif ":" in self._engine and precision == "float32":
                details.append("the converter left it all in float32")
            details += [program.kernels, *program.arithmetic.labels]
            versions = program.versions | versions
        words = self._runtime.words[0] if self._file else self._engine
        hardware = (program and program.accelerator) or processor_name()
        return Side(words, ", ".join(filter(None, details)), hardware, versions)

    @property
    def arithmetic(self) -> Arithmetic:
        return self._program.arithmetic if self._program else Arithmetic()

    @property
    def is_eager(self) -> bool:
        return False

    def in_float32(self) -> "RuntimeTarget":
        if self._file is None and self._engine != self._runtime.words[0]:
            if not self._exports_again:
                return self
            return RuntimeTarget(self._backend, self._model, self._runtime.words[0], self._probe)
        nodes = self._program.nodes if self._program else ()
        # A file that is narrow itself would stay so.
        if self.arithmetic.is_exact or coarsest(node.precision for node in nodes) != "float32":
            return self
        if self._exact is None:
            exact = copy.copy(self)
            exact._is_exact, exact._last = True, None
            with quiet():
                exact._program = exact._load(self._file) if self._file else None
            self._exact = exact
        return self._exact

    def explain(self, subject: Subject, row: str, operation: object) -> str | None:
        if self._file is None or self._last is None:
            return None
        pairing = self._last.pairing
        for slot, shape in pairing.other_shapes.items():
            view = {slot: pairing.views[slot]}
            given = pairing.trace(view, pairing.watched).values[slot]
            if slot.row == row and given.shape != pairing.shape(slot):  # The judge gives both.
                return f"check that {self._file.name} was exported from this model"
            # With its channels moved, an output that has as many of them may well be the same.
            if not pairing.views[slot].move or slot.row == row:
                return (
                    f"{self._file.name} gives an output of shape {shape} where the model gives "
                    f"{pairing.shape(slot)}, so check that it was exported from this model"
                )
        group = [call for call in pairing.calls.values() if row in (call.name, call.fused_into)]
        if any(getattr(call.operation, "weights", None) for call in group):
            return f"check that {self._file.name} was exported from these weights"
        return None

    def run(self, subject: Subject, plan: Plan) -> Trace:
        if self._last is None or self._last.pairing.subject is not subject:
            self._last = None
            self._last = self._convert(subject)
        last, pairing = self._last, self._last.pairing
        views = pairing.wanted(plan.record)
        nodes = {view.node for view in views.values()}
        if plan.record is not None and nodes <= last.untouched.keys():
            return pairing.trace(views, last.untouched)
        if nodes >= {view.node for slot, view in pairing.views.items() if slot.role == "out"}:
            return pairing.trace(views, pairing.watched)
        with quiet():
            return pairing.trace(views, run_batch(last.program, last.inputs, sorted(nodes)))

    def close(self) -> None:
        self._last = None
        for part in filter(None, [self._program, self._exact]):
            part.close()

    def _load(self, source: bytes | Path) -> Program:
        program = self._runtime.load(source)
        return program.in_float32() if self._is_exact else program

    def _convert(self, subject: Subject) -> _Converted:
        backend, keras_pass = self._backend, KerasPass(self._backend, self._probe, subject)
        trace, batch, finals = keras_pass.trace, keras_pass.batch, keras_pass.finals
        title, name = self._runtime.title, subject.model.name
        explain: Callable[[Exception], str] = reason
        convert = functools.partial(
            export, backend, self._probe, subject, self._engine, self._kept, batch
        )

        def attempt(plan: Plan) -> None:
            part = self._runtime.load(convert(sorted(plan.record or ()), plan))
            run_batch(part, arrangements(part, names, list(batch.values()))[0])

        if self._file is None:
            names, what = input_names(len(batch)), f"the converted {name!r}"
            explain = functools.partial(located_reason, trace=trace, attempt=attempt)
            with progress(f"exporting to {self._engine}"):
                with self._explained(f"{name!r} doesn't convert to {self._engine}", explain):
                    self.exported = convert(finals)
                with self._explained(f"{title} doesn't load {what}", explain):
                    self._program = self._load(self.exported)
        else:
            names = keras_pass.input_names()
            what = f"{self._file} in place of {name!r}"
        program = self._program
        assert program is not None

        with progress(f"matching layers with {self._runtime.words[0]} tensors") as show:
            with self._explained(f"{title} can't run {what}", explain):
                ways = arrangements(program, names, list(batch.values()))
                inputs, untouched, outputs = pair_outputs(program, ways, keras_pass.expected)
                watched = run_batch(program, inputs, program.visible)
            tensors = Tensors(watched, program.is_channels_first)
            graphs = keras_pass.graphs(program.nodes, program.arithmetic, tensors)
            anchors = match(graphs, keras_pass.output_pairs(outputs), show)
            # Behind a fault, outputs of one shape can be told apart only now that they are fed.
            points = map(keras_pass.points.origin, finals)
            fed = list(map(anchors.values.get, points, keras_pass.expected))
            again, _ = closest_outputs(program.outputs, tensors, fed)
            if [view.node for view in again] != [view.node for view in outputs]:
                outputs, anchors = again, match(graphs, keras_pass.output_pairs(again), show)
        if self._file is not None:
            self._require_same_model(anchors, len(finals))
        calls = converted_calls(trace.calls, anchors, is_own_export=self._file is None)
        return _Converted(
            program, inputs, untouched, Pairing.of(keras_pass, anchors, outputs, calls)
        )

    def _require_same_model(self, anchors: Anchors, outputs: int) -> None:
        """Nothing agrees and the weights have other sizes: no layer could be blamed for that."""
        agree = [point for point in anchors.views if anchors.error(point) <= anchors.limit(point)]
        kernels = list(anchors.graphs.points.kernels.values())
        stored = {size for node in anchors.graphs.nodes for size in node.weights}
        missing = sum(size not in stored for size in kernels)
        if not agree and len(anchors.views) <= outputs and 2 * missing > len(kernels):
            raise UsageError(
                f"{self._file} holds another model than {self._model.name!r}: none of its tensors "
                "agrees with a layer, and its weights have other sizes. See both with "
                "kerasdebug.describe, or export the model again."
            )

    @contextlib.contextmanager
    def _explained(
        self, failure: str, explain: Callable[[Exception], str] = reason
    ) -> Iterator[None]:
        try:
            with quiet():
                yield
        except Exception as error:
            if isinstance(error, UsageError):
                cause = str(error)
            elif is_out_of_memory(error):
                # ONNX Runtime says so only at the end of a long line, which `reason` cuts off.
                cause = f"it ran out of memory ({reason(error)})"
            else:
                cause = explain(error)
            # The converter's own text runs to pages. It stays within reach as `__context__`.
            raise UsageError(f"{failure}: {cause}.") from None
