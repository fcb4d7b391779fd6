"""Checks every stock loss, metric and optimizer. Run: python -m benchmarks.step_sweep

Each is checked on an untrained model, on a trained one, and on one that is very sure of a wrong
answer. An alarm is then confirmed without kerasdebug, by a real training step on each side.

It needs the TensorFlow backend. --parts, --targets and --only choose a part of it.
"""

import argparse
import contextlib
import inspect
import itertools
import json
import os
import subprocess
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers

TARGETS = ["xla", "mixed_float16", "mixed_bfloat16", "jax", "torch"]
STAGES = ["untrained", "trained", "overconfident"]
EXAMPLES, FEATURES, CLASSES = 64, 12, 5
# A real step confirms an alarm if the sides are further apart than rounding explains.
APART = {"mixed_float16": 4 * 2.0**-11, "mixed_bfloat16": 4 * 2.0**-8, "": 4 * 2.0**-16}
ARGUMENTS: dict[str, dict[str, Any]] = {
    **{name: {"num_classes": CLASSES} for name in ("MeanIoU", "OneHotMeanIoU")},
    **{name: {"num_classes": CLASSES, "target_class_ids": [0, 1]} for name in ("IoU", "OneHotIoU")},
    **{name: {"recall": 0.8} for name in ("PrecisionAtRecall",)},
    "RecallAtPrecision": {"precision": 0.8},
    "SensitivityAtSpecificity": {"specificity": 0.8},
    "SpecificityAtSensitivity": {"sensitivity": 0.8},
    **{f"{x}TopKCategoricalAccuracy": {"k": 2} for x in ("", "Sparse")},
}
ARGUMENTS["MeanIoU"] |= {"sparse_y_pred": False}
ARGUMENTS["IoU"] |= {"sparse_y_pred": False}
# These are wrappers, or take other arguments than labels and predictions.
NOT_SWEPT = {"Loss", "Metric", "Mean", "Sum", "MeanMetricWrapper", "Optimizer", "MultiOptimizer"}
BINARY = (
    "Binary",
    "AUC",
    "Precision",
    "Recall",
    "True",
    "False",
    "Sensitivity",
    "Specificity",
    "Dice",
    "Tversky",
)


def stock(module: Any, base: type) -> list[str]:
    found = (name for name, x in vars(module).items() if inspect.isclass(x) and issubclass(x, base))
    return sorted(name for name in found if name not in NOT_SWEPT)


def cases(parts: list[str]) -> Iterator[tuple[str, str]]:
    kinds = {
        "loss": stock(keras.losses, keras.losses.Loss),
        "metric": stock(keras.metrics, keras.metrics.Metric),
        "update": stock(keras.optimizers, keras.optimizers.Optimizer),
    }
    return ((part, name) for part in parts for name in kinds[part])


def task(name: str, classes: np.ndarray) -> tuple[str | None, np.ndarray]:
    """Return the last activation and the labels that a loss or a metric is meant for."""
    one_hot = np.eye(CLASSES, dtype="float32")[classes]
    if name == "Circle":
        return None, classes
    if name.startswith("Sparse") or name in (
        "MeanIoU",
        "IoU",
        "CategoricalGeneralizedCrossEntropy",
    ):
        return "softmax", classes
    if name.startswith(BINARY):
        return "sigmoid", one_hot
    if name.startswith(("Categorical", "TopK", "OneHot", "KL", "F1", "FBeta")):
        return (None if "Hinge" in name else "softmax"), one_hot
    if "Hinge" in name:
        return None, 2 * one_hot - 1
    is_positive = name.startswith("Poisson") or "Logarithmic" in name or "Percentage" in name
    return ("softplus", one_hot + 1) if is_positive else (None, one_hot)


def build(part: str, name: str, stage: str, **options: Any) -> tuple[Any, Any, Any]:
    """Return a compiled model and its batch, with the same weights in every process."""
    rng = np.random.default_rng(0)
    classes = np.arange(EXAMPLES) % CLASSES
    centres = rng.standard_normal((CLASSES, FEATURES))
    x = np.float32(centres[classes] + 0.3 * rng.standard_normal((EXAMPLES, FEATURES)))
    activation, y = task(name if part != "update" else "Categorical", classes)
    stack = [
        layers.Dense(16, "tanh", name="hidden"),
        # A loss that one side clips would be the fault of every optimizer's case.
        layers.Dense(CLASSES, None if part == "update" else activation, name="head"),
    ]
    if name == "CTC":
        stack[1:], y = (
            [layers.Dense(4 * CLASSES), layers.Reshape((4, CLASSES))],
            1 + classes[:, None] % 4,
        )
    model = keras.Sequential([keras.Input((FEATURES,)), *stack])
    first = rng.standard_normal((FEATURES, 16)) / FEATURES**0.5
    last = rng.standard_normal(model.weights[2].shape) / 4
    if stage != "untrained":
        last = _fitted(np.tanh(x @ first), y, classes, activation, name)
    if stage == "overconfident":
        last, y = 3 * last, np.concatenate([y[1:2], y[1:]])
    model.set_weights([first, np.zeros(16), last, np.zeros(last.shape[1])])
    optimizer, loss, metrics = "sgd", "mse", None
    if part == "update":
        arguments = [keras.optimizers.Adam()] if name == "LossScaleOptimizer" else []
        optimizer = getattr(keras.optimizers, name)(*arguments)
        loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    elif part == "loss":
        loss = getattr(keras.losses, name)()
    else:
        metrics = [getattr(keras.metrics, name)(name="swept", **ARGUMENTS.get(name, {}))]
        loss = _any_labels_loss
    model.compile(optimizer, loss, metrics=metrics, **options)
    return model, x, y


def _any_labels_loss(_: Any, outputs: Any) -> Any:
    """A metric's case needs a loss that takes its labels, whatever they are, and has a gradient."""
    return keras.ops.mean(outputs * keras.ops.arange(CLASSES, dtype="float32"), -1)


def _fitted(
    hidden: np.ndarray, y: np.ndarray, classes: np.ndarray, activation: str | None, name: str
) -> np.ndarray:
    """Return a last layer that least squares has fitted to every example, with a wide margin."""
    one_hot = np.eye(CLASSES)[classes]
    wanted = {"softmax": 12 * one_hot, "sigmoid": 16 * one_hot - 8}.get(activation or "")
    if name == "CTC":
        wanted = np.tile(12 * np.eye(CLASSES)[y[:, 0]], 4)
    elif wanted is None:
        wanted = np.log(np.expm1(y)) if activation else one_hot if y.ndim == 1 else y
    return np.linalg.lstsq(hidden, wanted, rcond=None)[0]


def warmed_up(model: Any, x: Any, y: Any, part: str, stage: str) -> None:
    """A trained model's optimizer has slots that are no longer zero."""
    for _ in range(3 if stage != "untrained" and part == "update" else 0):
        model.train_on_batch(x, y)


def real_step(part: str, name: str, stage: str, target: str) -> dict[str, list[float]]:
    """Return what Keras alone gives: the logs of one step, and each weight's change."""
    keras.mixed_precision.set_global_policy(target if "16" in target else "float32")
    try:
        options = {"jit_compile": target == "xla", "run_eagerly": target == "eager"}
        model, x, y = build(part, name, stage, **options)
        warmed_up(model, x, y, part, stage)
        before = model.get_weights()
        model.reset_metrics()
        logs = model.train_on_batch(x, y, return_dict=True)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    for weight, old, new in zip(model.weights, before, model.get_weights(), strict=True):
        logs["/".join(weight.path.split("/")[-2:])] = new - old
    return {key: np.ravel(values).tolist() for key, values in logs.items()}


def real_difference(case: tuple[str, str, str], target: str, row: Any) -> float:
    """Return the relative difference that a real step shows in what a row is about."""
    if target in ("jax", "torch"):
        command = [sys.executable, "-m", __spec__.name, "--real-step", json.dumps([*case, target])]
        printed = subprocess.check_output(command, env={**os.environ, "KERAS_BACKEND": target})
        there = json.loads(printed.splitlines()[-1])
    else:
        there = real_step(*case, target)
    here = real_step(*case, "eager")
    # A gradient shows in the change of the weights that it reaches first.
    start = {"loss": "loss" if row.phase == "forward" else "head/", "metric": "swept"}
    keys = (x for x in here if x.startswith(start.get(row.part, row.name.removeprefix("update:"))))
    errors = (
        np.linalg.norm(np.subtract(there[x], here[x])) / np.linalg.norm(here[x]) for x in keys
    )
    return float(max(np.nan_to_num(error, nan=np.inf) for error in errors))


def really_raises(case: tuple[str, str, str], target: str, row: Any) -> bool:
    try:
        real_difference(case, target, row)
    except Exception:
        return True
    return False


def sweep(parts: list[str], targets: list[str], only: list[str] | None) -> None:
    import kerasdebug as kd
    from kerasdebug.capture.backend import load_backend
    from kerasdebug.targets.worker.client import WorkerClient

    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for target in targets:
        with contextlib.ExitStack() as undo:
            if target in ("jax", "torch"):  # One process serves all the cases.
                undo.callback(WorkerClient.join(undo, load_backend(), target).leave, undo)
            for (part, name), stage in itertools.product(cases(parts), STAGES):
                if only and name not in only:
                    continue
                model, x, y = build(part, name, stage)
                warmed_up(model, x, y, part, stage)
                report, total = kd.compare(model, x, target, y=y), totals[part, target]
                where = f"{name}, {stage}, on {target}"
                case, gap = (part, name, stage), [x for x in report.unchecked if x.part == part]
                total["checks"] += 1
                if not any(row.part == part for row in report.rows):
                    kind, text = "unchecked", " ".join(report.not_compared)
                elif report.faults:
                    found = ((real_difference(case, target, x), x) for x in report.faults)
                    apart, row = min(found, key=lambda each: each[0])
                    kind = "real" if apart > APART.get(target, APART[""]) else "false"
                    text = f"{apart:.2g} apart: {row.name} {row.symptom}: {row.cause}"
                elif gap:
                    raises = "raised" in gap[0].cause and really_raises(case, target, gap[0])
                    kind, text = (
                        "raises" if raises else "unchecked",
                        f"{gap[0].name}: {gap[0].cause}",
                    )
                else:
                    continue
                total[kind] += 1
                print(f"{kind}: {where}: {text}", flush=True)
    print("| part | target | checks | false alarms | real | raises in Keras | unchecked |")
    print("| --- " * 7 + "|")
    for (part, target), total in sorted(totals.items()):
        counts = (str(total[key]) for key in ("checks", "false", "real", "raises", "unchecked"))
        print(f"| {part} | `{target}` | {' | '.join(counts)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["loss", "metric", "update"])
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--only", nargs="+", metavar="CLASS")
    parser.add_argument("--real-step", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.real_step:
        print(json.dumps(real_step(*args.real_step)))
    else:
        sweep(args.parts, args.targets, args.only)


if __name__ == "__main__":
    main()
