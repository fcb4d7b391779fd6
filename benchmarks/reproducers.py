"""The wrong side and the reproducer of each real fault. Run: python -m benchmarks.reproducers

Each script is run once more, in a process that can't import kerasdebug. It needs the TensorFlow
backend.
"""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import kerasdebug as kd
from benchmarks.cases import CASES, Case


@dataclass(frozen=True)
class Result:
    wrong_side: str | None
    lines: int
    has_data_file: bool
    fails: bool


def run_without_kerasdebug(script: Path) -> subprocess.CompletedProcess[str]:
    """A package of that name beside the script comes first on its path, and raises."""
    (script.parent / "kerasdebug.py").write_text("raise ImportError('a reproducer needs none')")
    command = [sys.executable, str(script)]
    return subprocess.run(command, capture_output=True, text=True, cwd=script.parent, check=False)


def try_case(case: Case, folder: Path) -> Result:
    gradients = case.phase == "backward"
    report = kd.compare(*case.build(), case.target, reference=case.reference, gradients=gradients)
    assert report.culprit is not None
    script = report.reproducer(folder / f"{case.name}.py")
    done = run_without_kerasdebug(script)
    fails = done.returncode == 1 and done.stdout.endswith("The two sides differ.\n")
    lines, has_data = len(script.read_text().splitlines()), Path(f"{script}.npz").exists()
    return Result(report.culprit.wrong_side, lines, has_data, fails)


def main() -> None:
    print("| case | wrong side | in fact right | lines | data file | fails in a new process |")
    print("| --- " * 6 + "|")
    results = {}
    for case in filter(lambda case: case.is_present, CASES):
        with tempfile.TemporaryDirectory() as folder:
            found = results[case] = try_case(case, Path(folder))
        right = " and ".join(case.right)
        cells = case.name, found.wrong_side, right, found.lines, found.has_data_file, found.fails
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    named = [case for case, found in results.items() if found.wrong_side]
    print(
        f"\nOf {len(results)} cases, {len(named)} name a wrong side, "
        f"{sum(results[case].wrong_side in case.right for case in named)} of them falsely. "
        f"{sum(x.fails for x in results.values())} scripts fail in a new process, "
        f"{sum(x.lines < 40 for x in results.values())} have under 40 lines, and "
        f"{sum(x.has_data_file for x in results.values())} need a data file."
    )


if __name__ == "__main__":
    main()
