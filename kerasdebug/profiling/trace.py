"""Reads each operation's time from a trace, with tensorboard-plugin-profile.

That package's native code runs in a process of its own, so that it can't take training down.
"""

import bisect
import functools
import importlib
import importlib.util
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kerasdebug.profiling import hlo

STEP_MARK = "train"
_TIMEOUT_SECS = 600
_SECS_PER_TICK = 1e-6
_ENDS = "end: "
# These wait for data, or for operations that the trace has as well.
_WAITING = re.compile(r".*Iterator.*|.*PartitionedCall|(Stateless)?(While|If|Case)|_?(Host)?Recv")

Event = dict[str, Any]


@dataclass(frozen=True)
class Operations:
    """What ran inside the marked steps.

    Attributes:
        seconds: The total by the operation's full name, or under "" where it has none.
        marks: The numbers of the marks that the trace holds.
        device: "CPU", or the kind of accelerator whose kernels were timed.
    """

    seconds: dict[str, float]
    marks: list[int]
    device: str


def read_operations(trace: Path) -> Operations:
    """Read an `.xplane.pb` file. This leaves other files beside it."""
    answer = trace.with_name("operations.json")
    result = subprocess.run(
        [sys.executable, "-m", __name__, trace, answer],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_TIMEOUT_SECS,
    )
    if result.returncode:
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        raise RuntimeError(lines[-1] if lines else f"its reader ended with {result.returncode}")
    return Operations(**json.loads(answer.read_bytes()))


def summarize(events: list[Event], programs: Path) -> Operations:
    """Add up the events of the trace viewer. `programs` is a folder of `.hlo_proto.pb` files."""
    spans = sorted((x for x in events if x.get("ph") == "X"), key=lambda x: x["ts"])
    for span in spans:
        span.setdefault("args", {})
    _join_ends(spans)
    marks = [x for x in spans if x["name"].startswith(STEP_MARK) and "step_num" in x["args"]]
    starts = [mark["ts"] for mark in marks]

    def is_in_step(span: Event) -> bool:
        """Validation, and whatever a callback runs, go by the same names."""
        at = bisect.bisect(starts, span["ts"]) - 1
        return at >= 0 and span["ts"] <= starts[at] + marks[at]["dur"]

    device, work = _work(events, [span for span in spans if is_in_step(span)])
    seconds: dict[str, float] = defaultdict(float)
    for name, ticks in _named(work, programs, is_host=device == "CPU"):
        seconds[name] += ticks * _SECS_PER_TICK
    return Operations(dict(seconds), sorted({int(x["args"]["step_num"]) for x in marks}), device)


def _join_ends(spans: list[Event]) -> None:
    """XLA hands some instructions to a thread pool, and notes their end in a second event."""
    latest: dict[str, Event] = {}
    for span in spans:
        if not span["name"].startswith(_ENDS):
            latest[span["name"]] = span
        elif start := latest.pop(span["name"].removeprefix(_ENDS), None):
            start["until_end"] = span["ts"] - start["ts"]


def _work(events: list[Event], spans: list[Event]) -> tuple[str, list[Event]]:
    """An accelerator's kernels if there are any, since the host then only launches them."""

    def names(kind: str) -> Iterator[tuple[Event, str]]:
        return ((x, x["args"]["name"]) for x in events if x.get("ph") == "M" and x["name"] == kind)

    found = ((x, re.search("/device:(GPU|TPU)", name)) for x, name in names("process_name"))
    devices = {x["pid"]: match[1] for x, match in found if match}
    lines = {
        (x["pid"], x["tid"])
        for x, name in names("thread_name")
        if name.startswith({"GPU": "Stream", "TPU": "XLA Ops"}.get(devices.get(x["pid"], ""), ()))
    }
    kernels = [span for span in spans if (span["pid"], span["tid"]) in lines]
    return (devices[kernels[0]["pid"]], kernels) if kernels else ("CPU", spans)


def _named(spans: Iterable[Event], programs: Path, is_host: bool) -> Iterator[tuple[str, float]]:
    runs: dict[tuple[str, str], list[Event]] = defaultdict(list)
    for span in spans:
        facts = span["args"]
        if "hlo_op" in facts and "hlo_module" in facts:
            runs[facts["hlo_module"], facts.get("run_id", "")].append(span)
        elif not is_host:
            yield facts.get("tf_op", "").partition(":")[0], span["dur"]
        else:
            name, _, kind = facts.get("long_name", span["name"]).rpartition(":")
            is_operation = name and kind.isidentifier() and not name.endswith(":")
            is_compiled = kind.startswith(("__inference", "Xla", "_Xla"))
            if is_operation and not is_compiled and not _WAITING.fullmatch(kind):
                yield name, span["dur"]
    for (module, _), run in runs.items():
        ran = {span["args"]["hlo_op"] for span in run}
        # Programs share names, and the events don't say which one they are of.
        origins = max(_programs(programs, module), key=lambda x: len(x.keys() & ran), default={})
        for span in run:
            if (
                origin := origins.get(span["args"]["hlo_op"], hlo.InstructionSource(""))
            ) is not None:
                # What else goes to the pool is quick, and its end mostly waits for a product.
                in_pool = span.get("until_end", 0) if origin.is_product else 0
                yield origin.operation, max(span["dur"], in_pool)


@functools.cache
def _programs(folder: Path, module: str) -> list[dict[str, hlo.InstructionSource | None]]:
    """Those of this name, the newest first."""
    pattern = re.compile(re.escape(module) + r"(?:\((\d+)\))?\.hlo_proto\.pb")
    found = [(int(m[1] or 0), x) for x in folder.iterdir() if (m := pattern.fullmatch(x.name))]
    return [hlo.origins(path.read_bytes()) for _, path in sorted(found, reverse=True)]


def _events(trace: Path) -> list[Event]:
    is_renamed = importlib.util.find_spec("xprof") is not None
    package = "xprof" if is_renamed else "tensorboard_plugin_profile"
    convert = importlib.import_module(f"{package}.convert.raw_to_tool_data")
    # Listing the tools writes out the compiled programs. Older releases end their names in "^".
    has_caret = any(name.endswith("^") for name in convert.xspace_to_tool_names([str(trace)]))
    text, _ = convert.xspace_to_tool_data([str(trace)], "trace_viewer" + "^" * has_caret, {})
    if text is None:
        raise RuntimeError(f"{package} can't read it")
    events: list[Event] = json.loads(text)["traceEvents"]
    return events


if __name__ == "__main__":
    _trace, _answer = map(Path, sys.argv[1:])
    _answer.write_text(json.dumps(asdict(summarize(_events(_trace), _trace.parent))))
