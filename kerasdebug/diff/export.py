"""Both sides' values of chosen rows, as a file. Only one row is in memory at a time."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.coverage import count_rows
from kerasdebug.diff.export_formats import (
    Chunks,
    Files,
    json_chunks,
    npy_chunks,
    text_chunks,
    zip_chunks,
)
from kerasdebug.diff.records import FAULTS, LayerDiff, LayerValues
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.errors import UsageError
from kerasdebug.paths import local_path, safe_name
from kerasdebug.text import count, printable

if TYPE_CHECKING:
    from kerasdebug.diff.report import Report

FORMATS = ("json", "zip", "npz")


class Export:
    """The selected rows of a report.

    Attributes:
        rows: Those that the selection matches, smallest index first.
        missing: Why a row had no values, by its index. It fills while the export is made.
    """

    def __init__(self, report: "Report", index: str | int) -> None:
        self._report = report
        self._selection = IndexSelection.parse(index)
        self.rows = self._selection.pick(report.rows)
        self.missing: dict[int, str] = {}
        self._without_gradients: dict[int, LayerDiff] = {}
        # From the layers alone, so that their files' names don't depend on what else was checked.
        self._digits = len(str(max((layer.index for layer in report.layers), default=0)))
        if not self.rows:
            indices = [row.index for row in report.rows] or [0]
            raise UsageError(
                f"The selection '{self._selection}' matches no layer. The indices run from "
                f"{min(indices)} to {max(indices)}, with {count(len(report.faults), 'fault')}."
            )

    @property
    def stored(self) -> list[LayerDiff]:
        """The rows that had values, once the export is made or surveyed."""
        return [row for row in self.rows if row.index not in self.missing]

    def survey(self) -> None:
        """Fill `missing` without writing anything."""
        for _ in self._entries():
            pass

    def notes(self) -> list[str]:
        """Say what the export lacks."""
        notes = []
        culprit = self._report.culprit
        if culprit is not None and all(row is not culprit for row in self.rows):
            notes.append(
                f"The export leaves out the culprit, {culprit.index}_{printable(culprit.name)}. "
                f"Select '{self._selection},faults' to include it."
            )
        if self.missing:
            first = next(row for row in self.rows if row.index in self.missing)
            selected = count_rows(row.part for row in self.rows)
            notes.append(
                f"No values for {len(self.missing):,} of {selected}. "
                f"{first.part.capitalize()} {first.index}: {self.missing[first.index]}"
            )
        if rows := list(self._without_gradients.values()):
            notes.append(
                f"The gradients at fault were not kept for {count_rows(x.part for x in rows)}, "
                f"such as {rows[0].index}_{printable(rows[0].name)}. The values that the export "
                "holds are from the forward pass, and may agree."
            )
        return notes

    def chunks(self, form: str) -> Chunks:
        """Give the bytes of a file in one of FORMATS."""
        if form == "json":
            return self._json()
        if form == "zip":
            return zip_chunks(self._text_files(), compress=True)
        if form == "npz":
            return zip_chunks(self._array_files(), compress=False)
        raise UsageError(f"{form!r} is not an export format. Use one of {', '.join(FORMATS)}.")

    def save(self, destination: str | os.PathLike[str]) -> Path:
        """Write a file in the format that its suffix names, or a folder: whole, or not at all."""
        path = local_path(destination, "path")
        form = path.suffix[1:].lower()
        is_folder = not form or os.fspath(destination).endswith(("/", os.sep)) or path.is_dir()
        if not is_folder and form not in FORMATS:
            raise UsageError(
                f"Cannot export to {path.name!r}. Use .json, .zip or .npz, or end the path in "
                "'/' for a folder."
            )
        try:
            if is_folder and path.exists() and any(path.iterdir()):
                raise UsageError(f"The folder {str(path)!r} is not empty. Name a new one.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".kerasdebug", dir=path.parent) as scratch:
                draft = Path(scratch, "export")
                if is_folder:
                    for name, chunks in self._text_files():
                        _write(draft / name, chunks)
                    path.mkdir(exist_ok=True)
                    for entry in draft.iterdir():
                        shutil.move(entry, path / entry.name)
                else:
                    _write(draft, self.chunks(form))
                    draft.replace(path)
        except OSError as error:
            raise UsageError(f"Cannot write {str(path)!r}: {error.strerror}.") from error
        return path

    def _entries(self) -> Iterator[tuple[LayerDiff, dict[str, Any], LayerValues | None]]:
        for row in self.rows:
            values = self._report.values(row.index)
            entry: dict[str, Any] = {
                "node": f"{row.index}_{row.name}",
                "shape": [*map(int, row.shape if values is None else values.reference.shape)],
                "dtype": row.dtype,
                "verdict": row.verdict,
                "cause": row.cause,
                "example": None if values is None else values.example,
            }
            if row.part != "layer":
                entry["part"] = row.part
            if values is None:
                entry["not_stored"] = self._report.why_no_values(row.index)
                self.missing[row.index] = entry["not_stored"]
            elif values.gradients is not None:
                shape = [*map(int, values.gradients[0].shape)]
                entry["gradients"] = {"shape": shape, "slice": values.gradient_slice}
            elif row.phase == "backward" and row.verdict in FAULTS:
                self._without_gradients[row.index] = row
            yield row, entry, values

    def _json(self) -> Chunks:
        for place, (_, entry, values) in enumerate(self._entries()):
            gradients = entry.pop("gradients", None)
            yield (b",\n" if place else b"[\n") + json.dumps(entry)[:-1].encode()
            yield from self._json_sides((values.reference, values.target) if values else None)
            if values and values.gradients:
                yield b',\n "gradients": ' + json.dumps(gradients)[:-1].encode()
                yield from self._json_sides(values.gradients)
                yield b"}"
            yield b"}"
        yield b"\n]\n"

    def _json_sides(self, arrays: tuple[Array, Array] | None) -> Chunks:
        """Give the reference's and the target's array as two more fields of an open object."""
        target, reference = str(self._report.target), str(self._report.reference)
        if target == reference:
            reference += " (reference)"
        for key, side in ((target, 1), (reference, 0)):
            yield f",\n {json.dumps(key)}: ".encode()
            yield from [b"null"] if arrays is None else json_chunks(arrays[side])

    def _text_files(self) -> Files:
        entries = []
        for row, entry, values in self._entries():
            entries.append(entry)
            if values is None:
                continue
            entry["file"] = f"{self._stem(row)}.txt"
            files = {entry["file"]: (values.reference, values.target)}
            if values.gradients is not None:
                name = entry["gradients"]["file"] = f"{self._stem(row)}.gradient.txt"
                files[name] = values.gradients
            for name, (reference, target) in files.items():
                yield f"reference/{name}", text_chunks(reference)
                yield f"target/{name}", text_chunks(target)
        yield "index.json", [self._manifest(entries).encode()]

    def _array_files(self) -> Files:
        entries = []
        for row, entry, values in self._entries():
            entries.append(entry)
            if values is not None:
                stem = entry["file"] = self._stem(row)
                for name, array in values.arrays().items():
                    yield f"{stem}/{name}.npy", npy_chunks(array)
        yield "index.npy", npy_chunks(np.array(self._manifest(entries)))

    def _manifest(self, entries: list[dict[str, Any]]) -> str:
        sides = {"target": str(self._report.target), "reference": str(self._report.reference)}
        rows = {
            "layers": [entry for entry in entries if "part" not in entry],
            "step_rows": [entry for entry in entries if "part" in entry],
        }
        return json.dumps({**sides, "notes": self.notes(), **rows}, indent=1) + "\n"

    def _stem(self, row: LayerDiff) -> str:
        return f"{row.index:0{self._digits}}_{safe_name(row.name)}"


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.writelines(chunks)
