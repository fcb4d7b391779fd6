"""What a long run costs the dashboard, as ratios within one run. Needs Linux, for /proc.

python -m benchmarks.dashboard [--loader python]
"""

import argparse
import dataclasses
import re
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np

from kerasdebug.diff.records import Side
from kerasdebug.events import summaries
from kerasdebug.events.summary_log import SummaryLog
from kerasdebug.events.summary_reader import SummaryReader
from kerasdebug.summaries.tensors import statistics_of
from tests.browser import LOADERS, chromium, open_tab, tensorboard
from tests.events import synthetic

TARGET = Side("xla")
BYTES_PER_CELL = 9 * 4  # one layer's metrics in one check
VISITS = 5
MB = 1e6
PAINTS = {
    "first_visit": "right after the start",
    "later_visits": "on later visits",
    "in_frame": "our frame alone",
}


@dataclasses.dataclass
class Run:
    first_visit: float
    later_visits: float
    in_frame: float
    reads: float
    memory: int


def write_run(log_dir, checks, layers):
    """Write a run in which one layer is at fault at one step. Give its writer and a report."""
    names = [f"block_{index // 10}/layer_{index}" for index in range(layers)]
    plain = synthetic.report(names=names, target=TARGET)
    healthy = [
        dataclasses.replace(
            plain,
            layers=[
                dataclasses.replace(layer, forward=synthetic.metrics("ok", ratio))
                for layer, ratio in zip(plain.layers, ratios, strict=True)
            ],
        )
        for ratios in np.random.default_rng(0).uniform(0, 0.6, (7, layers)).tolist()
    ]
    faulty = synthetic.report({names[-3]: "precision"}, names=names, target=TARGET)
    writer = synthetic.writer(log_dir, tensors="faults", target=TARGET)
    for step in range(checks):
        writer.write(step, faulty if step == checks * 3 // 4 else healthy[step % len(healthy)])
    return writer, plain


def write_summaries(log, steps, layers):
    """Log what `SummaryCallback` does for a stack of dense layers."""
    (found,) = statistics_of([np.random.default_rng(0).normal(size=1000).astype(np.float32)])
    names = [f"block_{index // 10}/layer_{index}" for index in range(layers)]
    tags = ("activations", "kernel", "bias", "kernel/gradients", "bias/gradients")
    values = [x for n in names for tag in tags for x in summaries.histogram(f"{n}/{tag}", found)]
    values += [summaries.scalar(f"{name}/sparsity", 0) for name in names]
    for step in steps:
        log.add(step, lambda: values)
    return sum(path.stat().st_size for path in log.written_folder().iterdir())


def counter(pid, file, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text())[1])


def peak_memory(server):
    """The peak resident bytes of TensorBoard and of its Rust data server."""
    children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    return sum(1024 * counter(pid, "status", "VmHWM") for pid in [server.pid, *children])


def paint_secs(browser, server, answer="overflows", last_part="#worst"):
    """Until every view is drawn: from typing the address, and from the start of our frame."""
    with open_tab(browser) as tab:
        started = time.perf_counter()
        tab.page.goto(f"{server.url}#kerasdebug")
        tab.settle()
        elapsed = time.perf_counter() - started
        in_frame = tab.frame.locator("main").evaluate("() => performance.now()") / 1000
        assert answer in tab.frame.locator("#answer").inner_text()
        assert tab.frame.locator(last_part).count() == 1
        assert not tab.errors, tab.errors
    return elapsed, in_frame


def fetch(server, route):
    size = 0
    with urllib.request.urlopen(f"{server.url}data/plugin/kerasdebug/{route}") as response:
        while chunk := response.read(2**20):
            size += len(chunk)
    return size


def update_reads(server, writer, report, first_step):
    """Append 100 checks. Give the bytes that the server then reads, over those appended."""
    before = synthetic.event_file(writer).stat().st_size
    read_before = counter(server.pid, "io", "rchar")
    for step in range(first_step, first_step + 100):
        writer.write(step, report)
    fetch(server, "timelines")
    appended = synthetic.event_file(writer).stat().st_size - before
    return (counter(server.pid, "io", "rchar") - read_before) / appended


def measure_run(browser, log_dir, loader, checks, layers):
    writer, report = write_run(log_dir, checks, layers)
    with tensorboard("--logdir", log_dir, loader=loader, with_tensorflow=True) as server:
        first, *later = (paint_secs(browser, server) for _ in range(1 + VISITS))
        reads = update_reads(server, writer, report, checks)
        return Run(first[0], *np.median(later, axis=0), reads, peak_memory(server))


def measure_summaries(browser, log_dir, loader, steps, layers):
    log = SummaryLog(log_dir)
    size = write_summaries(log, range(steps), layers)
    with tensorboard("--logdir", log_dir, loader=loader, with_tensorflow=True) as server:
        fetch(server, "summaries")  # The first read grows with the file, and is timed apart.
        parts = "finding", "[data-metric=gradient]"
        visits = [paint_secs(browser, server, *parts) for _ in range(VISITS)]
        read_before = counter(server.pid, "io", "rchar")
        appended = write_summaries(log, range(steps, steps + 100), layers) - size
        fetch(server, "summaries")
        reads = (counter(server.pid, "io", "rchar") - read_before) / appended
    return *np.median(visits, axis=0), reads


def first_read_secs(log_dir):
    started = time.process_time()
    SummaryReader(log_dir).refresh()
    return time.process_time() - started


def measure_export(log_dir, form):
    """Download 1,000 layers, 200 MB of values. Give the bytes sent, and the memory that took."""
    with tensorboard("--logdir", log_dir) as server:
        fetch(server, "timelines")
        # Forget the peak of TensorBoard's start, which would hide a smaller one.
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")
        before = peak_memory(server)
        started = time.perf_counter()
        size = fetch(server, f"export?run=diff/xla&step=0&index=-1&format={form}")
        return size, peak_memory(server) - before, time.perf_counter() - started


def write_secs(log_dir, tensors):
    """The median cost of one healthy check of five layers."""
    report = synthetic.report()
    values = [report.values(layer.index) for layer in report.layers]
    report = dataclasses.replace(report, values=values.__getitem__)
    writer = synthetic.writer(log_dir, tensors=tensors)
    times = []
    for step in range(300):
        started = time.perf_counter()
        writer.write(step, report)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loader", choices=LOADERS, default="rust")
    parser.add_argument("--no-exports", action="store_true", help="skip the slow downloads")
    args = parser.parse_args()
    passed = []

    def show(what, ratio, limit, detail):
        passed.append(ratio <= limit)
        verdict = "ok" if passed[-1] else "OVER"
        print(f"{what:<44}{ratio:6.2f}×  limit {limit}×  {verdict:<5}{detail}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        with chromium() as browser:
            small = measure_run(browser, root / "small", args.loader, 20, 20)
            large = measure_run(browser, root / "large", args.loader, 10_000, 500)
            short = measure_summaries(browser, root / "short", args.loader, 20, 20)
            long = measure_summaries(browser, root / "long", args.loader, 1_000, 100)
        for field, when in PAINTS.items():
            slow, quick = getattr(large, field), getattr(small, field)
            show(f"first paint, {when}", slow / quick, 3, f"{slow:.2f} s against {quick:.2f} s")
        # TensorBoard's Python loader lives in the same process, and reads the new bytes too.
        readers = 2 if args.loader == "python" else 1
        show("bytes read in an update / bytes appended", large.reads, readers + 0.1, "")
        metrics, memory = 10_100 * 500 * BYTES_PER_CELL, large.memory - small.memory
        detail = f"{memory / MB:.0f} MB against {metrics / MB:.0f} MB"
        show("added peak memory / the metrics' size", memory / metrics, 2, detail)
        detail = f"{long[1]:.2f} s against {short[1]:.2f} s"
        show("summaries: first paint, our frame alone", long[1] / short[1], 3, detail)
        show("summaries: bytes read / bytes appended", long[2], readers + 0.1, "")
        print(f"first read of 1,100 steps × 100 layers: {first_read_secs(root / 'long'):.1f} s")

        if not args.no_exports:
            names = [f"layer_{index}" for index in range(1000)]
            report = synthetic.report(names=names, target=TARGET, shape=(3, 250, 100))
            synthetic.write_log(root / "export", {0: report}, tensors="-1")
            for form in ("npz", "json", "zip"):
                size, memory, secs = measure_export(root / "export", form)
                detail = f"{memory / MB:.1f} MB for a file of {size / MB:.0f} MB, in {secs:.0f} s"
                show(f"added peak memory / 200 MB of values, .{form}", memory / 200e6, 0.25, detail)

        bare, full = (write_secs(root / "write", tensors) for tensors in (None, "0-9"))
        print(f"writing a check of 5 layers: {bare * 1e3:.2f} ms, {full * 1e3:.2f} ms with tensors")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
