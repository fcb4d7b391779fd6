"""Runs the passes of the search for the layer to blame when only the outputs differ."""

from collections.abc import Mapping

from kerasdebug.capture.calls import Plan, Slot, Tensor, Trace
from kerasdebug.checker.passes import Passes
from kerasdebug.diff.judging import harm
from kerasdebug.diff.measure import relative_error
from kerasdebug.diff.records import Metrics
from kerasdebug.progress import progress


class Bisection:
    """Watches the first rows, or keeps them exact, to find how many it takes to cure the outputs.

    A later check tries the last culprit first, which takes two runs and compiles nothing.
    """

    def __init__(self) -> None:
        self._last: str | None = None

    def find(
        self, passes: Passes, output: Metrics, watched: Trace, feeds: Mapping[Slot, Tensor]
    ) -> tuple[str, float, bool] | None:
        """Return the row, the outputs' error without it, and whether watching it is the cure.

        `output` judges a run in which nothing was watched. Both runs were given `feeds`.
        """
        calls, finals = passes.expected.calls, passes.output_slots
        rows = [name for name, call in calls.items() if not (call.is_graph and call.children)]
        to_numpy, values = passes.backend.to_numpy, passes.plain.values

        def error_of(trace: Trace) -> float:
            slots = filter(trace.values.__contains__, finals)
            return max(
                relative_error(to_numpy(values[s]), to_numpy(trace.values[s])) for s in slots
            )

        is_fusion_fault = error_of(watched) <= output.limit
        if not is_fusion_fault and not passes.target.takes_feeds:
            return None

        with progress("finding the layer by bisection") as show:

            def error_with(count: int) -> float:
                show(f"{count} of {len(rows)} layers")
                slots = [slot for name in rows[:count] for slot in calls[name].slots("out")]
                if is_fusion_fault:
                    plan = Plan(frozenset([*finals, *slots]), feeds, calls)
                else:
                    exact = passes.with_masks_and_draws({slot: values[slot] for slot in slots})
                    plan = Plan(frozenset(finals), {**feeds, **exact}, calls)
                return error_of(passes.target.run(passes.subject, plan))

            guess = rows.index(self._last) if self._last in rows else None
            found = harm.bisect(output, error_with, len(rows), guess)
        if found is None:
            return None
        self._last = rows[found[0]]
        return self._last, found[1], is_fusion_fault
