"""Adds a log directory to those that every release must open: python -m tests.stored.make NAME

Run it whenever something new is stored. Never change or remove one that is already here.
"""

import contextlib
import dataclasses
import io
import json
import sys
from pathlib import Path

import kerasdebug as kd
from kerasdebug.cli.main import main
from tests.summaries.reading import Logged


def shown(folder, *options):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        main(["show", str(folder), "--json", *options])
    return json.loads(text.getvalue().replace(json.dumps(str(folder))[1:-1], "."))


def contents(folder):
    """All that the public readers give."""
    found = {"show": shown(folder), "checks": {}, "values": {}, "reproducers": {}}
    for timeline in kd.read(folder):
        for step in timeline.steps:
            key, report = f"{timeline.name} {step}", timeline.report(step)
            found["checks"][key] = shown(folder, "--run", timeline.name, "--step", str(step))
            stored = ((row.name, report.values(row.index)) for row in report.rows)
            found["values"][key] = {
                name: {part: f"{x.shape} {x.tobytes().hex()}" for part, x in each.arrays().items()}
                for name, each in stored
                if each is not None
            }
            if not isinstance(case := report._culprit_case(), str):
                arrays = {name: f"{x.shape} {x.tobytes().hex()}" for name, x in case.arrays.items()}
                sides = [*map(dataclasses.asdict, case.sides)]
                found["reproducers"][key] = {"code": case.code, "sides": sides, **arrays}
    logged = Logged(folder / "summaries")
    found["summaries"] = {tag: list(logged[tag]) for tag in sorted(logged.tags)}
    return found


def train(folder):
    import keras

    from tests.support import BadGradient, chain, normal

    x = normal(8, 1, 2, 1)
    x[5, 0, 1] = float("nan")
    stack = [keras.layers.Dense(2, "relu", name="dense"), BadGradient(2.0, "float16", name="slope")]
    norm = keras.layers.BatchNormalization(name="norm")
    pixels = [keras.layers.Rescaling(2.0, name="scale"), keras.layers.Flatten(name="flat")]
    overflow = [
        keras.layers.Rescaling(0.01, 12.0),
        keras.layers.Activation("exponential", name="exp"),
    ]
    model = chain(x, *pixels, norm, *stack, *overflow, keras.layers.Rescaling(1e-5))
    model.compile("sgd", "mse", metrics=["mae"])
    ours = [
        kd.DiffCallback(folder, target="eager+mixed_float16", every_steps=9, tensors="4-99,faults"),
        kd.SummaryCallback(folder, every_steps=9),
    ]
    model.fit(x, normal(8, 2), batch_size=2, shuffle=False, verbose=0, callbacks=ours)


if __name__ == "__main__":
    folder = Path(__file__).parent / sys.argv[1]
    folder.mkdir()
    train(folder)
    (folder / "expected.json").write_text(json.dumps(contents(folder)) + "\n")
