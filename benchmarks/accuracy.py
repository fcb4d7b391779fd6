"""How well culprits are named. Run: python -m benchmarks.accuracy [cases] [healthy] [floors]

cases    Real faults, beside per-layer `allclose` and TensorFlow's QuantizationDebugger.
healthy  Ten keras.applications and two pretrained models, under every target. It takes an hour or
         more, so --results keeps each finished run, and --models and --targets choose a part.
floors   The smallest planted fault that each precision catches.

It needs the TensorFlow backend and the `benchmarks` extra.
"""

import argparse
import contextlib
import functools
import json
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import kerasdebug as kd
from benchmarks import floors
from benchmarks.cases import CASES
from benchmarks.confirm import is_confirmed
from benchmarks.models import HEALTHY
from kerasdebug.checker import checker
from kerasdebug.diff.judging import gradient_causes

IN_PROCESS = ["graph", "xla", "float64", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16"]
RUNTIMES = ["litert", "litert:float16", "litert:dynamic", "litert:int8", "onnx"]
TARGETS = [*IN_PROCESS, "jax+xla", "torch", *RUNTIMES]


def compare_beside_allclose(*args: Any, **kwargs: Any) -> tuple[kd.Report, list[str]]:
    """Also give the layers that `allclose` flags when the whole model runs on the target."""
    flagged: list[str] = []
    carried_error = checker._carried_error

    def spy(passes: Any, carried: Any, name: str) -> float:
        for slot in passes.plain.calls[name].slots("out"):
            if slot in carried.values:
                pair = (passes.backend.to_numpy(x.values[slot]) for x in (carried, passes.plain))
                if not np.allclose(*pair, rtol=1e-5, atol=1e-5, equal_nan=True):
                    flagged.append(name)
                    break
        return carried_error(passes, carried, name)

    with mock.patch.object(checker, "_carried_error", spy):
        report = kd.compare(*args, **kwargs)
    rows = {row.name for row in report.layers}  # The model itself is seldom one.
    return report, [name for name in flagged if name in rows]


def debugger_suspects(model: Any, x: Any, target: str) -> list[str] | None:
    if target == "litert:int8":
        from benchmarks.quantization_debugger import suspects

        with contextlib.suppress(Exception):  # It can't run every model that converts.
            return suspects(model, x)
    return None


def score(accused: list[str] | None) -> str:
    if accused is None:
        return ""
    others = len(set(accused) - {"culprit"})
    return f"{'named' if accused[:1] == ['culprit'] else 'missed'}, {others} accused"


def run_cases() -> None:
    print("| case | target | kerasdebug | unchecked | allclose | QuantizationDebugger |")
    print("| --- " * 6 + "|")
    for case in filter(lambda case: case.is_present, CASES):
        model, x = case.build()
        gradients = None if case.is_runtime else True
        report, flagged = compare_beside_allclose(
            model, x, case.target, reference=case.reference, gradients=gradients
        )
        culprit = report.culprit
        first = [culprit.name] if culprit and culprit.phase == case.phase else []
        ours = score([*first, *(fault.name for fault in report.faults if fault is not culprit)])
        others = score(flagged), score(debugger_suspects(model, x, case.target))
        cells = case.name, f"`{case.target}`", ours, str(len(report.unchecked)), *others
        print(f"| {' | '.join(cells)} |", flush=True)


def check_healthy(model: Any, x: Any, target: str) -> dict[str, Any]:
    """Runtimes are checked in inference mode, and the rest in training mode with gradients."""
    upstream, explain = {}, gradient_causes.explain

    def spy(evidence: Any, *rest: Any) -> Any:
        upstream[evidence.row.forward.name] = next(iter(evidence.upstream.values()))
        return explain(evidence, *rest)

    try:
        with mock.patch.object(gradient_causes, "explain", spy):
            training = target not in RUNTIMES
            report, flagged = compare_beside_allclose(model, x, target, training=training)
    except kd.UsageError as error:
        return {"error": str(error)}
    suspects = debugger_suspects(model, x, target)
    gaps = [row for row in report.unchecked if not row.cause.startswith("it is fused into")]
    return {
        "layers": len(report.layers),
        "fused": len(report.unchecked) - len(gaps),
        "unchecked": Counter(f"{row.kind}: {row.cause[:60]}" for row in gaps),
        "faults": [
            {
                "layer": fault.name,
                "text": f"{fault.symptom}: {fault.cause}",
                "confirmed": is_confirmed(
                    model, x, report, fault, target, upstream.get(fault.name)
                ),
            }
            for fault in report.faults
        ],
        "output": report.output.verdict,
        "allclose": len(flagged),
        "debugger": suspects and len(suspects),
    }


def run_healthy(models: list[str], targets: list[str], store: Path | None) -> None:
    lines = store.read_text().splitlines() if store and store.exists() else []
    results = {(run["model"], run["target"]): run for run in map(json.loads, lines)}
    build = functools.lru_cache(maxsize=1)(lambda name: HEALTHY[name]())
    for name in models:
        for target in (target for target in targets if (name, target) not in results):
            start = time.process_time()
            run = {"model": name, "target": target, **check_healthy(*build(name), target)}
            results[name, target] = run
            print(f"{time.process_time() - start:4.0f} s  {json.dumps(run)[:1500]}", flush=True)
            if store:
                with store.open("a") as file:
                    file.write(json.dumps(run) + "\n")
    print_healthy([results[name, target] for target in targets for name in models])


def print_healthy(runs: list[dict[str, Any]]) -> None:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for run in (run for run in runs if "error" not in run):
        real = sum(fault["confirmed"] for fault in run["faults"])
        outputs_alone = run["output"] not in ("ok", "unchecked") and not run["faults"]
        totals[run["target"]].update(
            models=1,
            layers=run["layers"],
            false=len(run["faults"]) - real + outputs_alone,
            real=real,
            unchecked=sum(run["unchecked"].values()),
            fused=run["fused"],
            allclose=run["allclose"],
            debugger=run["debugger"] or 0,
        )
    print("| target | models | layers | false alarms | real | unchecked | fused | allclose flags |")
    print("| --- " * 8 + "|")
    for target, total in totals.items():
        counts = (f"{total[key]:,}" for key in ("models", "layers", "false", "real"))
        keys = ("unchecked", "fused", "allclose")
        shares = (f"{total[key] / total['layers']:.1%}" for key in keys)
        print(f"| `{target}` | {' | '.join([*counts, *shares])} |")
    if "litert:int8" in totals:
        print(f"QuantizationDebugger flags {totals['litert:int8']['debugger']:,} layers.")
    for run in runs:
        where = f"{run['model']} on {run['target']}"
        if "error" in run:
            print(f"{where} doesn't run: {run['error']}")
        for fault in run.get("faults", ()):
            kind = "real" if fault["confirmed"] else "FALSE"
            print(f"{kind}: {where}: {fault['layer']} {fault['text']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cases", "floors", "healthy"])
    parser.add_argument("--models", nargs="+", choices=HEALTHY, default=list(HEALTHY))
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--results", type=Path, help="a file that keeps the healthy runs")
    args = parser.parse_args()
    healthy = functools.partial(run_healthy, args.models, args.targets, args.results)
    for part in args.parts:
        {"cases": run_cases, "floors": floors.main, "healthy": healthy}[part]()


if __name__ == "__main__":
    main()
