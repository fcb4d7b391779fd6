"""One kind of `session.run`: what it runs, whether it trains, and what a replay needs from it."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from kerasdebug.arrays import Array
from kerasdebug.errors import UsageError
from kerasdebug.sessions import graphs
from kerasdebug.sessions.graphs import Op, Tensor, Variable

# Values by tensor name.
Values = dict[str, Array]

_WRITES = re.compile(r"(Resource)?((Sparse)?Apply|Scatter|Assign).*")
_OVERWRITES = ("Assign", "AssignVariableOp")


def names_in(structure: Any) -> tuple[str, ...]:
    """The names of the fetches, or of the keys of a `feed_dict`."""
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return tuple(x if isinstance(x, str) else x.name for x in leaves)


class Run:
    """The part of a graph that these fetches run, given these feeds."""

    def __init__(self, graph: Any, fetches: Iterable[str], feeds: Iterable[str]) -> None:
        self.graph = graph
        self.fed = frozenset(feeds)
        elements = map(graph.as_graph_element, fetches)
        self.ops = graphs.ancestors(
            (x if isinstance(x, tf.Operation) else x.op for x in elements),
            lambda op: (*self.makers(op), *op.control_inputs),
        )
        keys = tf.compat.v1.GraphKeys
        trainable = graph.get_collection(keys.TRAINABLE_VARIABLES)
        self.global_step = tf.compat.v1.train.get_global_step(graph)
        others = graph.get_collection(keys.GLOBAL_VARIABLES) + graph.get_collection(
            keys.LOCAL_VARIABLES
        )
        self._variables = {x.op: x for x in (*trainable, *others)}
        self.weights: list[Variable] = [x for x in trainable if x.op in self.ops]
        self._writes: dict[Op, list[Op]] = {}
        for op in graphs.in_order(graph, self.ops):
            if op.inputs and _WRITES.fullmatch(op.type):
                written = op.inputs[0].op
                while written.type in (*graphs.SWITCHES, *graphs.ENTERS):
                    written = written.inputs[0].op
                self._writes.setdefault(written, []).append(op)

    @property
    def trains(self) -> bool:
        """Overwriting a weight, as an initializer does, counts only together with a step."""
        updates = (op for weight in self.weights for op in self.writes_to(weight))
        if any(op.type not in _OVERWRITES for op in updates):
            return True
        if self.weights and self.writes_to(self.global_step):
            return True
        # What a `cond` or a function does with the global step can't be seen from outside.
        users = (op for op in self.global_step.op.outputs[0].consumers() if op in self.ops)
        return any(map(graphs.calls_function, users)) and any(
            graphs.GRADIENT_SCOPE.match(op.name) for op in self.ops
        )

    def writes_to(self, variable: Variable) -> list[Op]:
        return self._writes.get(variable.op, [])

    def makers(self, op: Op) -> list[Op]:
        """The operations that make its inputs, but for the inputs that are fed."""
        return [tensor.op for tensor in op.inputs if tensor.name not in self.fed]

    @functools.cached_property
    def hidden(self) -> set[Op]:
        return graphs.inside_control_flow(self.graph)

    def can_replay(self, op: Op) -> bool:
        """Not if its inputs are hidden, as those of the `Identity` behind a `cond` are."""
        return self.hidden.isdisjoint((op, *self.makers(op))) and graphs.is_pure(op)

    def is_source(self, tensor: Tensor) -> bool:
        """Whether its value must come from the real step."""
        return tensor.name in self.fed or not self.can_replay(tensor.op)

    def variable_behind(self, tensor: Tensor) -> Variable | None:
        """The variable whose value this source is."""
        op = tensor.op.inputs[0].op if tensor.op.type == "ReadVariableOp" else tensor.op
        return None if tensor.name in self.fed else self._variables.get(op)

    def provides(self, tensor: Tensor) -> bool:
        """Whether fetching it along takes no batch and needs no feed that the run doesn't."""
        needed = graphs.ancestors([tensor.op], lambda op: (*self.makers(op), *op.control_inputs))
        return tensor.op not in self.hidden and all(
            self.can_replay(op) or op.type == "ReadVariableOp" or op in self._variables
            for op in needed - self.ops
            if not any(output.name in self.fed for output in op.outputs)
        )


class Capture:
    """Takes from a real step all that is needed to compute some tensors again.

    Only sources are fetched: batches, random draws, variables and what control flow gives.
    Fetching anything between them would stop TensorFlow from fusing it, and change the step.

    Attributes:
        ops: What a replay runs, in order.
        sources: What it is fed.
        fetches: The sources that the real step must give, by name.
    """

    def __init__(self, run: Run, wanted: Iterable[Tensor]) -> None:
        wanted = list(wanted)

        def makers(tensors: Iterable[Tensor]) -> list[Op]:
            return [x.op for x in tensors if not run.is_source(x)]

        needed = graphs.ancestors(makers(wanted), lambda op: makers(op.inputs))
        self.ops = graphs.in_order(run.graph, needed)
        used = (*wanted, *(x for op in self.ops for x in op.inputs))
        self.sources = list({x.name: x for x in used if run.is_source(x)}.values())
        self.fetches: dict[str, Tensor] = {}
        self._variables: dict[str, Variable] = {}
        for tensor in self.sources:
            variable = run.variable_behind(tensor)
            if variable is not None:
                self._variables[tensor.name] = variable
                # A reference variable would be read while the step updates it.
                if tensor.op.type != "ReadVariableOp" or tensor.op not in run.ops:
                    continue
            if tensor.op in run.hidden:
                raise UsageError(
                    f"{tensor.name} is inside a while_loop or cond, where it can't be fetched. "
                    "Give a tensor that the loop or branch returns."
                )
            if tensor.op not in run.ops and tensor.name not in run.fed:
                raise UsageError(
                    f"The training run doesn't compute or feed {tensor.name}, and fetching it "
                    "could eat a batch. Give only tensors that follow from the training batch."
                )
            self.fetches[tensor.name] = tensor

    def read_before_step(self, session: Any) -> Values:
        """The variables that the real step can't give."""
        return _read(session, {k: x for k, x in self._variables.items() if k not in self.fetches})

    def read_variables(self, session: Any) -> Values:
        return _read(session, self._variables)


def _read(session: Any, variables: Mapping[str, Variable]) -> Values:
    return copied(session.run(variables)) if variables else {}


def copied(values: Mapping[str, Any]) -> Values:
    """A fed tensor comes back as the user's own array, which they may fill again."""
    return {name: np.array(value) for name, value in values.items()}
