"""Rules about the run as a whole: its loss, its first NaN, and its time."""

import math

from kerasdebug.stats.averages import RECENT_STEPS
from kerasdebug.stats.health.history import History, Sign, Signs
from kerasdebug.stats.snapshot import Snapshot, layer_of, main_term

# Below this, a loss may jump by any factor and still be good.
_SMALL_LOSS = 0.1
_MOSTLY = 0.5
# A tiny model always waits for Keras's own batching, and nobody gains from being told.
_LEAST_WAIT_SECS = 0.01


def diverging_loss(now: Snapshot, past: History) -> Signs | None:
    loss, first, least = now.loss, past.first_loss, past.least_loss
    if loss is None or first is None:
        return None
    start, earlier = max(abs(first), _SMALL_LOSS), past.ongoing.get(None)
    # Rare, huge labels throw an average far up, but leave most batches as they were.
    easiest, usual = (_recent(now, measure, loss) for measure in ("least_loss", "median_loss"))
    # A term that is phased in, such as a VAE's, takes back by design what the rest has gained.
    raw = now.losses("raw")
    is_phased_in = raw.get("add_loss", 0) > max(raw.get("total", 0), 0) / 5
    has_given_back = least < first / 10 and loss > max(first / 2, _SMALL_LOSS) and not is_phased_in
    # A clipped cross-entropy collapses to a ceiling, and grows no further.
    if least > 0 and (has_given_back or loss > max(5 * least, 2 * start)):
        evidence = f"The loss diverges: it had fallen to {least:.3g}, and is now {loss:.3g}."
        return {None: Sign(evidence, loss, is_enough=usual > 3 * least)}
    if loss > 5 * start:
        # The first batch may have been an easy one, so the rise must go on, or leave none such.
        is_new = earlier is None or past.last_step - (earlier.since or 0) < RECENT_STEPS
        goes_on = earlier is not None and min(loss, usual) > 3 * earlier.value
        is_enough = goes_on or (is_new and loss > 1000 * start and easiest > loss / 10)
        evidence = f"The loss diverges: it has grown from {first:.3g} to {loss:.3g}."
        return {None: Sign(evidence, loss, is_enough=is_enough)}
    # The best loss of a Poisson model lies far below 0.
    if loss < -100 * max(start, 1) and not now.measure("counts"):
        evidence = f"The loss falls without end: it has gone from {first:.3g} to {loss:.3g}."
        return {
            None: Sign(evidence, loss, is_enough=earlier is not None and loss < 2 * earlier.value)
        }
    return {}


def _recent(now: Snapshot, measure: str, default: float) -> float:
    found = main_term(now.measure(measure))
    return default if found is None else found


def is_lost(now: Snapshot) -> bool:
    """Whether a loss or a weight is NaN or Inf, so that the other numbers mean nothing."""
    return not (
        all(map(math.isfinite, now.losses("raw").values()))
        and all(x.is_finite for x in (*now.weights.values(), *now.inputs.values()))
    )


def first_nan(now: Snapshot, past: History) -> Signs | None:
    """What statistics alone can tell, where the step was not replayed."""
    if not is_lost(now):
        return {}
    if tag := next((tag for tag, x in now.weights.items() if not x.is_finite), None):
        since = f" It was finite at step {past.previous.step}." if past.previous else ""
        evidence = f"{tag} holds NaN or Inf before this step.{since}"
        return {layer_of(tag): Sign(evidence, kind="nan" if now.step else "nan_weight")}
    if row := next((row for row, x in now.inputs.items() if not x.is_finite), None):
        return {None: Sign(f"The input that {row} is given holds NaN or Inf.", kind="nan_input")}
    if now.weights and now.activations:
        if row := next((row for row, x in now.activations.items() if not x.is_finite), None):
            evidence = f"{row} is the first logged layer to give NaN or Inf, with finite weights."
            return {row: Sign(evidence, kind="nan_forward")}
        evidence = "The loss is NaN or Inf, though the logged weights and activations are finite."
        return {None: Sign(evidence, kind="nan_loss")}
    return {None: Sign("The loss is NaN or Inf.")}


def endless_overflow(now: Snapshot, past: History) -> Signs | None:
    if not now.gradients:
        return None
    bad = [tag for tag, x in now.gradients.items() if not x.is_finite]
    return {
        layer_of(tag): Sign(f"The gradient of {tag} is NaN or Inf at every logged step.")
        for tag in reversed(bad)
    }


def waiting_for_data(now: Snapshot, past: History) -> Signs | None:
    timing = now.measure("timing")
    if steps := timing.get("steps"):
        waited, whole = timing.get("waited", 0) / steps, timing.get("seconds", 0) / steps
        if not whole >= waited > max(_LEAST_WAIT_SECS, _MOSTLY * whole):
            return {}
        evidence = (
            f"Training mostly waits for data: {waited * 1e3:,.0f} ms of each step's "
            f"{whole * 1e3:,.0f} ms ({waited / whole:.0%})."
        )
        return {None: Sign(evidence, since=now.step - int(steps))}
    queues = [tag for tag in now.scalars if tag.startswith("input/") and tag.endswith("/fill")]
    if not queues or past.previous is None or past.previous.step >= now.step:
        return None
    # The last queue is the one that feeds the model.
    whole = (now.wall_time - past.previous.wall_time) / (now.step - past.previous.step)
    if now.scalars[queues[-1]] > 0 or whole < 2 * _LEAST_WAIT_SECS:
        return {}
    name = queues[-1].removeprefix("input/").removesuffix("/fill")
    return {None: Sign(f"Training waits for data: the queue {name} is empty at each logged step.")}
