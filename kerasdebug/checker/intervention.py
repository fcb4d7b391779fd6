"""Finds the layer to blame when only the outputs differ, by bisection."""

import functools
from collections.abc import Callable, Container, Mapping

from kerasdebug.capture.calls import Plan, Slot, Tensor, Trace
from kerasdebug.checker.outputs import output_slots
from kerasdebug.checker.passes import Passes
from kerasdebug.diff.judging import limits
from kerasdebug.diff.judging.causes import Judgement, as_share
from kerasdebug.diff.measure import relative_error
from kerasdebug.diff.records import Metrics
from kerasdebug.progress import progress

# A culprit accounts for most of the error. One that only tips a sum over the limit doesn't.
_LEFT_AFTER_CURE = 0.5


class Intervention:
    """Watches the first rows, or keeps them exact, and finds how many it takes to cure the outputs.

    A later check tries the last culprit first, which takes two runs and compiles nothing.
    """

    def __init__(self) -> None:
        self._last: str | None = None

    def find(
        self,
        passes: Passes,
        output: Metrics,
        carried: Trace,
        feeds: Mapping[Slot, Tensor],
        cleared: Container[str],
    ) -> tuple[str, Judgement] | None:
        """`output` is the untouched run's verdict. `carried` watched every row, given `feeds`.

        `cleared` holds the rows that agree by themselves.
        """
        calls, finals = passes.expected.calls, output_slots(passes)
        rows = [name for name, call in calls.items() if not (call.is_graph and call.children)]
        to_numpy, values = passes.backend.to_numpy, passes.plain.values

        def error_of(trace: Trace) -> float:
            pairs = ((values[slot], trace.values.get(slot)) for slot in finals)
            return max(
                relative_error(to_numpy(ours), to_numpy(theirs))
                for ours, theirs in pairs
                if theirs is not None
            )

        is_hidden = error_of(carried) <= output.limit
        if not is_hidden and not passes.target.takes_feeds:
            return None

        with progress("finding the layer by bisection") as show:

            @functools.cache
            def error(count: int) -> float:
                if not count:
                    return output.carried_error
                show(f"{count} of {len(rows)} layers")
                slots = [slot for name in rows[:count] for slot in calls[name].slots("out")]
                if is_hidden:
                    plan = Plan(frozenset([*finals, *slots]), feeds, calls)
                else:
                    exact = passes.with_masks_and_draws({slot: values[slot] for slot in slots})
                    plan = Plan(frozenset(finals), {**feeds, **exact}, calls)
                return error_of(passes.target.run(passes.subject, plan))

            guess = rows.index(self._last) + 1 if self._last in rows else None
            count = _first_cure(lambda n: error(n) <= output.limit, len(rows), guess)
            before, after = error(count - 1), error(count)
        if after > output.limit or after > _LEFT_AFTER_CURE * before:
            return None
        self._last = name = rows[count - 1]
        return name, _judgement(passes, name, is_hidden, name in cleared, before, output)


def _first_cure(cures: Callable[[int], bool], total: int, guess: int | None) -> int:
    """A count that cures where one less doesn't. Zero is known not to."""
    if guess and cures(guess) and not cures(guess - 1):
        return guess
    low, high = 0, total
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if cures(middle) else (middle, high)
    return high


def _judgement(
    passes: Passes, name: str, is_hidden: bool, is_cleared: bool, error: float, output: Metrics
) -> Judgement:
    effect = "differ in NaN or Inf" if output.nonfinite else f"are {as_share(error)} off"
    fmt = passes.number_format(name) if name in passes.own.calls else limits.FORMATS["float32"]
    if not is_cleared:
        cause = (
            f"it can't be judged by itself, but the outputs {effect} unless its output is "
            f"{'read' if is_hidden else 'kept exact'}; run it alone on both sides."
        )
        return Judgement(output.verdict, "makes the outputs differ", cause)
    if is_hidden:
        cause = (
            f"it agrees by itself, but the outputs {effect} unless its output is read, which "
            "stops it being fused with what follows; merge or rewrite these layers."
        )
        return Judgement(output.verdict, "goes wrong only when it is fused", cause)
    cause = (
        f"it agrees by itself, but the outputs {effect} unless its output is kept exact: later "
        "layers amplify its error, or are fused with it; "
    )
    cause += "keep it and them in float32." if fmt.is_half else "look at the layers that it feeds."
    return Judgement(output.verdict, "has a small error that grows", cause)
