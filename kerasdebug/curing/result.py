"""What `cure` returns."""

import os
import tempfile
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kerasdebug.diff.report import Report
from kerasdebug.errors import UsageError
from kerasdebug.paths import local_path
from kerasdebug.text import as_share, count, printable

_WIDTH = 100


class Figures(NamedTuple):
    """A model before or after its cure.

    Attributes:
        faults: How many rows are at fault.
        size: The bytes of the `.tflite` file or, in 16 bits, of the weights.
        output_error: The relative L2 error of the model's worst output.
    """

    faults: int
    size: int
    output_error: float

    def __str__(self) -> str:
        return (
            f"{count(self.faults, 'fault')}, {self.size:,} bytes, "
            f"output error {error_in_words(self.output_error)}"
        )


@dataclass(frozen=True, repr=False)
class Cure:
    """The layers to keep in float32, and the model that keeps them. Print it to read the answer.

    Attributes:
        keep_float32: The layers' names, as `compare` takes them. It is empty if the model needs
            no cure, or has none.
        report: The check of the file that `save` writes. Where there is no file, it is the check
            of the model with `keep_float32`. So `report.ok` says whether the model is cured.
        summary: The answer, in a sentence or two.
        changes: The lines of code that make the cure.
        before: The figures with no layer kept.
        after: Those with the cure, or None if there is none.
        checks: How many checks the search took. For int8, each converts the model.
        notes: What the figures leave out, in sentences.
    """

    keep_float32: list[str]
    report: Report
    summary: str
    changes: list[str]
    before: Figures
    after: Figures | None
    checks: int
    notes: list[str] = field(default_factory=list)
    _content: bytes = b""
    _suffix: str = ""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the `.keras` or `.tflite` file that `report` has checked, and return its path.

        A file that is there already is replaced only once the new one is whole.
        """
        if not self._content:
            raise UsageError(self.notes[0] if self.after else f"Nothing to save. {self.summary}")
        file = file_path(path, self._suffix, "path")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".kerasdebug", dir=file.parent) as scratch:
                with open(draft := Path(scratch, "draft"), "wb") as stream:
                    stream.write(self._content)
                    stream.flush()
                    os.fsync(stream.fileno())
                draft.replace(file)
        except OSError as error:
            raise UsageError(f"Cannot write {str(file)!r}: {error.strerror or error}.") from error
        return file

    def __bool__(self) -> bool:
        raise TypeError("A Cure is neither true nor false. Use cure.report.ok.")

    def __repr__(self) -> str:
        lines = [*textwrap.wrap(self.summary, _WIDTH), ""]
        if self.changes:
            lines += [*(f"    {line}" for line in self.changes), ""]
        lines.append(f"  before  {self.before}")
        if self.keep_float32:
            lines.append(f"  after   {self.after}")
        closing = " ".join([*self.notes, f"The search took {count(self.checks, 'check')}."])
        return "\n".join(map(printable, [*lines, "", *textwrap.wrap(closing, _WIDTH)]))


def error_in_words(error: float) -> str:
    """Return an output error as a percentage. It is infinite for NaN or Inf, and NaN if unknown."""
    if error != error:
        return "unknown"
    return "NaN or Inf" if error == float("inf") else as_share(error)


def file_path(path: str | os.PathLike[str], suffix: str, argument: str) -> Path:
    """Return where to save a cured model, or raise if the name is for another format."""
    file = local_path(path, argument)
    if file.suffix != suffix:
        raise UsageError(
            f"The cured model is a {suffix} file, so {argument} must end in {suffix}. It is "
            f"{os.fspath(path)!r}."
        )
    return file
