"""Both sides' values of chosen layers, as a file. Only one layer is in memory at a time."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kerasdebug.diff.export_formats import (
    Chunks,
    Files,
    json_chunks,
    npy_chunks,
    text_chunks,
    zip_chunks,
)
from kerasdebug.diff.records import LayerDiff, LayerValues
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.errors import UsageError
from kerasdebug.paths import local_path, safe_name
from kerasdebug.text import count, printable

if TYPE_CHECKING:
    from kerasdebug.diff.report import Report

FORMATS = ("json", "zip", "npz")


class Export:
    """The selected layers of a report.

    Attributes:
        layers: Those that the selection matches, smallest index first.
        missing: Why a layer had no values, by its index. It fills while the export is made.
    """

    def __init__(self, report: "Report", index: str | int) -> None:
        self._report = report
        self._selection = IndexSelection.parse(index)
        self.layers = self._selection.pick(report.layers)
        self.missing: dict[int, str] = {}
        indices = [layer.index for layer in report.layers] or [0]
        self._digits = len(str(max(indices)))
        if not self.layers:
            raise UsageError(
                f"The selection '{self._selection}' matches no layer. The indices run from "
                f"{min(indices)} to {max(indices)}, with {count(len(report.faults), 'fault')}."
            )

    def survey(self) -> None:
        """Fill `missing` without writing anything."""
        for _ in self._entries():
            pass

    def notes(self) -> list[str]:
        """Say what the export lacks."""
        notes = []
        culprit = self._report.culprit
        if culprit is not None and all(layer is not culprit for layer in self.layers):
            notes.append(
                f"The export leaves out the culprit, {culprit.index}_{printable(culprit.name)}. "
                f"Select '{self._selection},faults' to include it."
            )
        if self.missing:
            index, reason = next(iter(self.missing.items()))
            notes.append(
                f"No values for {len(self.missing):,} of {count(len(self.layers), 'layer')}. "
                f"Layer {index}: {reason}"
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
        for layer in self.layers:
            values = self._report.values(layer.index)
            entry = {
                "node": f"{layer.index}_{layer.name}",
                "shape": [*map(int, layer.shape if values is None else values.reference.shape)],
                "dtype": layer.dtype,
                "verdict": layer.verdict,
                "cause": layer.cause,
                "example": None if values is None else values.example,
            }
            if values is None:
                entry["not_stored"] = self._report.why_no_values(layer.index)
                self.missing[layer.index] = str(entry["not_stored"])
            yield layer, entry, values

    def _json(self) -> Chunks:
        target, reference = str(self._report.target), str(self._report.reference)
        if target == reference:
            reference += " (reference)"
        for place, (_, entry, values) in enumerate(self._entries()):
            yield (b",\n" if place else b"[\n") + json.dumps(entry)[:-1].encode()
            for key, side in ((target, "target"), (reference, "reference")):
                yield f",\n {json.dumps(key)}: ".encode()
                yield from [b"null"] if values is None else json_chunks(getattr(values, side))
            yield b"}"
        yield b"\n]\n"

    def _text_files(self) -> Files:
        entries = []
        for layer, entry, values in self._entries():
            entries.append(entry)
            if values is not None:
                name = entry["file"] = f"{self._stem(layer)}.txt"
                yield f"reference/{name}", text_chunks(values.reference)
                yield f"target/{name}", text_chunks(values.target)
        yield "index.json", [self._manifest(entries).encode()]

    def _array_files(self) -> Files:
        entries = []
        for layer, entry, values in self._entries():
            entries.append(entry)
            if values is not None:
                stem = entry["file"] = self._stem(layer)
                for name, array in values.arrays().items():
                    yield f"{stem}/{name}.npy", npy_chunks(array)
        yield "index.npy", npy_chunks(np.array(self._manifest(entries)))

    def _manifest(self, entries: list[dict[str, Any]]) -> str:
        sides = {"target": str(self._report.target), "reference": str(self._report.reference)}
        return json.dumps({**sides, "notes": self.notes(), "layers": entries}, indent=1) + "\n"

    def _stem(self, layer: LayerDiff) -> str:
        return f"{layer.index:0{self._digits}}_{safe_name(layer.name)}"


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.writelines(chunks)
