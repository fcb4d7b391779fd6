"""Rules about gradients, and about what the updates do to the weights."""

import itertools
import math

from kerasdebug.stats.health.history import History, Sign, Signs, relative_size
from kerasdebug.stats.snapshot import Numbers, Snapshot, layer_of

_VANISHED = 1e-4
_EXPLODED = 1e3
_GAIN, _GAINING_LAYERS = 2.0, 4
# Weights that start near zero are meant to change by many times their size.
_LEAST_WEIGHT = 0.05
_TINY_UPDATE = 1e-6
_TINY_RATE = 1e-5
_REAL_GRADIENT = 1e-4
# A shift cancels in a distance or a normalization, and one step leaves a recurrent kernel idle.
_MAY_REST = ("/bias", "/beta", "/recurrent_kernel")


def exploding_gradients(now: Snapshot, past: History) -> Signs | None:
    if not (norms := _layer_norms(now)):
        return None
    layer = max(norms, key=norms.__getitem__)
    seen = f"Gradients explode: that of {layer} has a norm of {norms[layer]:.3g}"
    sizes = [(row, now.activations[row].rms) for row in norms if row in now.activations]
    gaining = [b for (_, x), (b, y) in itertools.pairwise(sizes) if y > _GAIN * x > 0]
    # Later on, outputs may have grown because the labels are large.
    if now.step == 0 and len(gaining) >= _GAINING_LAYERS and norms[layer] > _EXPLODED:
        (first, small), (last, large) = sizes[0], max(sizes, key=lambda pair: pair[1])
        if large > _EXPLODED * small:
            growth = f"the activations grow from {small:.3g} in {first} to {large:.3g} in {last}"
            return {gaining[0]: Sign(f"{seen}, and {growth}.")}
    if now.loss is None:
        return None
    # Set against the loss and the weights, so that the labels' unit doesn't matter.
    weights, loss = now.weights, max(abs(now.loss), abs(past.first_loss or 0), 1.0)
    pulls = (x.norm * weights[tag].rms for tag, x in now.gradients.items() if tag in weights)
    if max(pulls, default=0) < _EXPLODED * loss:
        return {}
    sign = Sign(f"{seen}, at a loss of {now.loss:.3g}.", is_enough=bool(past.ongoing))
    return {next(iter(past.ongoing), layer): sign}


def vanishing_gradients(now: Snapshot, past: History) -> Signs | None:
    """Only from the first layer on: a residual branch or a query may well start out quiet."""
    if not (norms := {layer: norm for layer, norm in _layer_norms(now).items() if norm}):
        return None
    if past.has_learned(now) or past.rate_change(now) > 0:
        return {}
    top = max(norms, key=norms.__getitem__)
    faint = itertools.takewhile(lambda layer: norms[layer] < _VANISHED * norms[top], norms)
    return {
        layer: Sign(
            f"Gradients vanish on their way back: that of {layer} has a norm of "
            f"{norms[layer]:.2g}, and that of {top} {norms[top]:.2g}."
        )
        for layer in faint
    }


def no_gradient(now: Snapshot, past: History) -> Signs | None:
    if not _has_gradients(now):
        return None
    weights, before = now.weights, past.previous.others if past.previous else {}
    untrained = now.measure("untrained")
    tags = {tag: x for tag, x in {**weights, **now.gradients}.items() if tag not in untrained}
    silent = [tag for tag, x in tags.items() if x.size and now.gradients.get(tag, _ZERO).is_zero]
    # A loss that is met in full has no gradient, and a warm-up may not have woken a zero layer.
    is_met = now.loss == 0 or past.has_learned(now)
    if (len(silent) == len(tags) and is_met) or now.scalars.get("learning_rate") == 0:
        return {}
    learning = {layer_of(tag) for tag in tags.keys() - silent}
    silent = [
        tag
        for tag in silent
        if not (tag.endswith(_MAY_REST) and tag in now.gradients and layer_of(tag) in learning)
    ]
    signs: dict[str | None, Sign] = {}
    for tag in reversed(_in_order(now, silent)):
        # A branch that only some batches take has moved between the logged steps.
        if tag not in weights or tag not in before or _only_decayed(before[tag], weights[tag]):
            evidence = f"{tag} is trainable, but gets no gradient and never learns."
            signs[layer_of(tag)] = Sign(evidence)
    return signs


def stuck_weights(now: Snapshot, past: History) -> Signs | None:
    if not _has_gradients(now) or past.previous is None:
        return None
    if (relative_size(now, "drift") or 0) < _TINY_UPDATE:  # This says nothing of any one weight.
        return None
    before, weights = past.previous, now.weights
    least = max(_REAL_GRADIENT, max(x.rms for x in now.gradients.values()) / 100)
    return {
        layer_of(tag): Sign(
            f"{tag} never moves, though its gradient is about {x.rms:.2g} and other weights do.",
            since=before.step,
        )
        for tag, x in now.gradients.items()
        if x.size > 1
        and min(x.rms, before.gradients.get(tag, _ZERO).rms) > least
        and now.measure("drift").get(tag) == 0
        and weights.get(tag) == before.others.get(tag)
    }


def large_updates(now: Snapshot, past: History) -> Signs | None:
    """One bold step is fine if it pays, so the loss has the last word."""
    steps = max(now.measure("drift_steps").values(), default=0)
    ratios = {
        "update": relative_size(now, "update", _LEAST_WEIGHT) or 0,
        "drift": (relative_size(now, "drift", _LEAST_WEIGHT) or 0) / max(steps, 1),
    }
    measure = max(ratios, key=ratios.__getitem__)
    if past.has_learned(now, share=0.2):
        return {}
    if past.ongoing and (now.loss is not None or ratios[measure] >= 1):
        return past.ongoing
    if not ratios[measure] >= 1:
        return {} if now.measures and now.has_parts else None
    changes = now.measure(measure)
    tag = max(now.weights, key=lambda tag: changes.get(tag, 0) ** 2 * now.others[tag].size)
    return {
        layer_of(tag): Sign(
            f"The updates are far too large: one step changed the weights by "
            f"{ratios[measure]:.3g} times their own size, {tag} the most{_at_rate(now)}."
        )
    }


def small_updates(now: Snapshot, past: History) -> Signs | None:
    steps = max(now.measure("drift_steps").values(), default=0)
    if not _has_gradients(now) or not steps or (drift := relative_size(now, "drift")) is None:
        return None
    if past.has_moved or past.has_learned(now) or past.rate_change(now):
        return {}
    # At a minimum the weights rest too, but there the gradient is as small as their steps.
    gradient = math.hypot(*(x.norm for x in now.gradients.values()))
    weights = math.hypot(*(x.norm for x in now.weights.values()))
    share = drift / steps
    is_pulled = gradient > _REAL_GRADIENT * weights and share * weights < _TINY_RATE * gradient
    if share >= _TINY_UPDATE or not is_pulled:
        return {}
    how = f"a step changes the weights by {share:.2g} of their size"
    evidence = f"The updates are far too small: {how if share else 'the weights never move'}"
    return {None: Sign(f"{evidence}{_at_rate(now)}.", since=now.step - int(steps))}


_ZERO = Numbers(0, 0, 0, 0, 0, 0, 0, 0)


def _has_gradients(now: Snapshot) -> bool:
    """Not at a step that loss scaling skips."""
    return bool(now.gradients) and all(x.is_finite for x in now.gradients.values())


def _in_order(now: Snapshot, tags: list[str]) -> list[str]:
    """Sort weights as their layers ran. One with no row goes with the weight before it."""
    places = {row: place for place, row in enumerate(now.activations)}
    found, place = {}, -1
    for tag in tags:
        found[tag] = place = places.get(layer_of(tag), place)
    return sorted(tags, key=found.__getitem__)


def _layer_norms(now: Snapshot) -> dict[str, float]:
    norms: dict[str, float] = {}
    for tag in _in_order(now, list(now.gradients)) if _has_gradients(now) else ():
        norms[layer_of(tag)] = math.hypot(norms.get(layer_of(tag), 0), now.gradients[tag].norm)
    return norms


def _only_decayed(before: Numbers, now: Numbers) -> bool:
    """Whether a weight is what it was, but for the factor that weight decay gives."""
    factor = now.peak / before.peak if before.peak else 1.0
    pairs = zip(before[4:], now[4:], strict=True)
    is_shrunk = factor == 1 or (factor < 1 and now.size > 1)
    return is_shrunk and all(abs(old * factor - new) <= 1e-5 * now.peak for old, new in pairs)


def _at_rate(now: Snapshot) -> str:
    rate = now.scalars.get("learning_rate")
    return "" if rate is None else f", at a learning rate of {rate:.3g}"
