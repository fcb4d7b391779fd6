"""Finds the loss that a run minimizes, and its terms."""

from kerasdebug.sessions import graphs
from kerasdebug.sessions.graphs import Op, Tensor
from kerasdebug.sessions.runs import Run

_SUMS = ("Add", "AddV2", "AddN")


def find_losses(run: Run) -> list[Tensor]:
    """What `tf.gradients` started from: one tensor, or one per tower.

    The loss is no ancestor of the update. But `tf.gradients` opens the name scope
    `gradients/<name>_grad` for each operation that it passes, even where it adds nothing there.
    """
    graph = run.graph
    scopes = {found[0] for op in run.ops if (found := graphs.GRADIENT_SCOPE.match(op.name))}
    # An imported graph knows only the scopes that hold an operation.
    filled = {op.name.rpartition("_grad/")[0] for op in graph.get_operations()}

    def was_passed(op: Op) -> bool:
        return any(
            name in filled or graph.unique_name(f"{name}_grad", False) != f"{name}_grad"
            for name in (f"{scope}/{op.name}" for scope in scopes)
        )

    with graph.name_scope(None):
        passed = {op for op in graph.get_operations() if was_passed(op)}
    return [
        op.outputs[0]
        for op in graphs.in_order(graph, passed - run.hidden)
        if not any(user in passed for tensor in op.outputs for user in tensor.consumers())
    ]


def terms_of(losses: list[Tensor]) -> dict[str, Tensor]:
    """A single loss is the `total`, and the scalars that add up to it are its terms."""
    if len(losses) != 1:
        return {graphs.label_of(loss): loss for loss in losses}
    summands = _summands(losses[0])
    terms = {graphs.label_of(x): x for x in summands} if len(summands) > 1 else {}
    return terms | {"total": losses[0]}


def _summands(loss: Tensor) -> list[Tensor]:
    found, waiting = [], [loss]
    while waiting:
        tensor = waiting.pop()
        if tensor.op.type in _SUMS and graphs.is_scalar(tensor):
            waiting += tensor.op.inputs
        elif tensor.op.type != "Const":
            found.append(tensor)
    return found[::-1]
