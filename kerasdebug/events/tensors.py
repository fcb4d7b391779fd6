"""Full tensors beside a timeline: what is kept within the budget, and reading it back."""

import contextlib
import os
import secrets
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.records import FAULTS, GRADIENT_ARRAYS, LayerValues, Part
from kerasdebug.diff.report import Report, culprit_case_or_reason
from kerasdebug.diff.reproducer.case import FaultCase
from kerasdebug.diff.reproducer.storing import as_stored, from_stored
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.errors import brief
from kerasdebug.events.budget import FILE_NAME, Budget
from kerasdebug.events.names import TENSORS
from kerasdebug.events.remote.mirror import mirror_of
from kerasdebug.events.remote.spool import spool_of
from kerasdebug.paths import try_to_delete

FOLDER = TENSORS
# An upper bound on what the zip and npy formats add to each array.
_ARRAY_OVERHEAD = 512
# Reading one layer parses its file's whole table of contents, so that is kept short.
_LAYERS_PER_FILE = 25
# An array that may have no batch axis is only cut when it has more elements than this.
_WHOLE_ELEMENTS = 2**16
# The key of the culprit's reproducer among the rows' indices, and the reasons for having none.
_CASE = "reproducer"
_WHY_NO_CASE = {
    None: 'nothing was stored for it. DiffCallback(tensors="faults") would store it',
    "max_bytes": "there was no room for its weights. A larger max_bytes= would store them",
    "not_stock": "a log holds one only for a stock layer. A report from compare can write others",
}


class TensorStore:
    """Keeps selected rows' values in `folder`, within `max_bytes`.

    A row's first fault gets a file of its own, which stays. A check's worst examples share
    files, and the oldest of those make room for anything new.
    """

    def __init__(self, folder: Path, selection: IndexSelection, max_bytes: int) -> None:
        self._folder = folder
        self._selection = selection
        # Unique without a look at the folder, which may be remote. Later writers sort later.
        self._writer = time.time_ns() // 10**6 * 10**6 + secrets.randbelow(10**6)
        self._saved = 0
        self._faulted: set[str] = set()
        self._cases: dict[tuple[str, str], list[str] | str] = {}
        self._spool = spool_of(folder)
        self._budget = Budget(max_bytes, _sizes(folder))
        self._to_delete: list[str] = []

    def store(self, step: int, report: Report, places: dict[str, Any]) -> None:
        """Store a check's values, and note in `places` where each row's went, or why not.

        If getting one row's values raises, the others are stored before that error is raised.
        """
        self._to_delete = [x for x in self._to_delete if not try_to_delete(self._folder / x)]
        selected = self._selection.pick(report.rows)
        places.update({str(row.index): "failed" for row in selected})
        examples: dict[int, LayerValues] = {}
        example_bytes = 0
        first_error = None
        # Faults go first, so that they get what room there is.
        for row in sorted(selected, key=lambda row: row.verdict not in FAULTS):
            index = row.index
            try:
                values = storable_values(report, index)
            except Exception as error:
                first_error = first_error or error
                continue
            if isinstance(values, str):
                places[str(index)] = values
                continue
            if row.verdict in FAULTS and row.name not in self._faulted:
                fits = self._budget.fits(_size(values))
                kept = values if fits else worst_example(values, row.part)
                if self._budget.fits(_size(kept)):
                    places.update(self._save(f"step{step}-fault{index}", {index: kept}))
                    self._faulted.add(row.name)
                    continue
            example = worst_example(values, row.part)
            if self._budget.fits(example_bytes + _size(example)):
                examples[index] = example
                example_bytes += _size(example)
            else:
                places[str(index)] = "max_bytes"
        if (culprit := report.culprit) and any(row is culprit for row in selected):
            key = culprit.name, culprit.symptom
            if key not in self._cases:
                self._cases[key] = self._save_case(f"step{step}-fault{culprit.index}", report)
            places[_CASE] = self._cases[key]
        # A first fault may have taken room that these were counting on.
        while examples and not self._budget.fits(example_bytes):
            index, example = examples.popitem()
            example_bytes -= _size(example)
            places[str(index)] = "max_bytes"
        items = list(examples.items())
        for start in range(0, len(items), _LAYERS_PER_FILE):
            group = dict(items[start : start + _LAYERS_PER_FILE])
            places.update(self._save(f"step{step}-examples", group))
        if first_error is not None:
            raise first_error

    def _save_case(self, label: str, report: Report) -> list[str] | str:
        """Store what the culprit's reproducer is written from. Return its place, or why not."""
        case = culprit_case_or_reason(report)
        if isinstance(case, str) or (arrays := as_stored(case)) is None:
            return "not_stock"
        if not self._budget.fits(_bytes_of(arrays)):
            return "max_bytes"
        return [self._write(label, {f"{_CASE}/{name}": x for name, x in arrays.items()})]

    def _save(self, label: str, layers: Mapping[int, LayerValues]) -> dict[str, Any]:
        arrays = {
            f"{index}/{name}": array
            for index, values in layers.items()
            for name, array in values.arrays().items()
        }
        name = self._write(label, arrays)
        return {str(index): [name, *_layout(values)] for index, values in layers.items()}

    def _write(self, label: str, arrays: Mapping[str, Any]) -> str:
        for name in self._budget.in_the_way(_bytes_of(arrays)):
            if not try_to_delete(self._folder / name):
                self._to_delete.append(name)
        self._saved += 1
        path = self._folder / f"{self._writer}-{self._saved}-{label}.npz"
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            np.savez(path, **arrays)
        except BaseException:
            with contextlib.suppress(OSError):
                path.unlink()
            raise
        self._budget.count(path.name, path.stat().st_size)
        if self._spool:
            self._spool.add_tensors(path, self._budget.max_bytes)
        return path.name


def _layout(values: LayerValues) -> list[Any]:
    """Return what `StoredValues` needs to know about a row's arrays."""
    gradients = [] if values.gradients is None else [True, values.gradient_slice]
    return [values.example, int(values.channel_axis), len(values.inputs), *gradients]


def storable_values(report: Report, index: int) -> LayerValues | str:
    """Return a row's values, or the word under which a log notes why it has none.

    Strings are arrays of Python objects, which would have to be pickled. They are left out.
    """
    if (values := report.values(index)) is None:
        return "absent"
    if values.reference.dtype.hasobject or values.target.dtype.hasobject:
        return "not_numbers"
    if any(array.dtype.hasobject for array in values.inputs):
        return replace(values, inputs=())
    return values


def _sizes(folder: Path) -> dict[str, int]:
    sizes = {}
    for name in os.listdir(folder) if folder.is_dir() else ():
        with contextlib.suppress(FileNotFoundError):  # Another writer made room, or uploaded it.
            sizes[name] = (folder / name).stat().st_size
    return sizes


def worst_example(values: LayerValues, part: Part = "layer") -> LayerValues:
    """Keep the example with the most misplaced NaN and Inf, or else with the largest error.

    A weight's change has no examples, and a gradient may have none. They stay whole if they are
    small, and are otherwise cut along their first axis in the same way.
    """
    kept = replace(values, inputs=())
    if values.example is None and (part == "layer" or values.reference.size > _WHOLE_ELEMENTS):
        (reference, target), place = _worst_slice(values.reference, values.target)
        kept = replace(kept, reference=reference, target=target, example=place)
    is_whole = values.gradient_slice is None
    if values.gradients and is_whole and values.gradients[0].size > _WHOLE_ELEMENTS:
        gradients, place = _worst_slice(*values.gradients)
        kept = replace(kept, gradients=gradients, gradient_slice=place)
    return kept


def _worst_slice(reference: Array, target: Array) -> tuple[tuple[Array, Array], int | None]:
    """Return both sides at their worst place along the first axis, and that place, if any."""
    if not (reference.ndim and reference.size and reference.shape[:1] == target.shape[:1]):
        return (reference, target), None
    comparable = reference.shape == target.shape and reference.dtype.kind in "biuf"
    worst = _worst_row(reference, target) if comparable else 0
    # Copied, so that the whole batch need not stay in memory.
    return (reference[worst : worst + 1].copy(), target[worst : worst + 1].copy()), worst


def _worst_row(reference: Array, target: Array) -> int:
    reference, target = reference.reshape(len(reference), -1), target.reshape(len(target), -1)
    with np.errstate(all="ignore"):
        wide = np.result_type(reference, target, np.float32)
        difference = np.subtract(target, reference, dtype=wide)
        squares = np.einsum("ij,ij->i", difference, difference)
        if np.isfinite(squares).all() and squares.any():
            return int(squares.argmax())
        same = (target == reference) | (np.isnan(target) & np.isnan(reference))
        misplaced = (~same & ~np.isfinite(difference)).sum(axis=1)
        largest = np.where(np.isfinite(difference), np.abs(difference), 0).max(axis=1)
        return int((misplaced if misplaced.any() else largest).argmax())


def _size(values: LayerValues) -> int:
    return _bytes_of(values.arrays())


def _bytes_of(arrays: Mapping[str, Array]) -> int:
    return sum(array.nbytes + _ARRAY_OVERHEAD for array in arrays.values())


class StoredValues:
    """The full tensors of one check, each row's loaded when it is asked for."""

    def __init__(self, folder: Path, places: Mapping[str, Any], selection: str) -> None:
        self._folder = folder
        self._places = places
        self._selection = selection

    def get(self, index: int) -> LayerValues | None:
        """Load a row's values, if they are there."""
        found = self._load(index)
        return found if isinstance(found, LayerValues) else None

    def why_missing(self, index: int) -> str:
        """Say why `get` gives None, and which option would have stored the values."""
        found = self._load(index)
        return found if isinstance(found, str) else ""

    def culprit_case(self) -> FaultCase | str:
        """Load what the culprit's reproducer is written from, or say in a clause why not."""
        if not isinstance(place := self._places.get(_CASE), list):
            return _WHY_NO_CASE.get(place and str(place), _WHY_NO_CASE[None])
        try:
            with self._reading(place[0], _CASE) as read:
                return from_stored(read)
        except Exception as error:  # As for values, damaged bytes raise all kinds.
            return f"what was stored for it can't be read ({brief(error)})"

    def _load(self, index: int) -> LayerValues | str:
        place = self._places.get(str(index))
        if place is None:
            wider = index if self._selection == "none" else f"{self._selection},{index}"
            return f'Not stored. DiffCallback(tensors="{wider}") would store these values.'
        if place == "max_bytes":
            return "Not stored, for lack of room. A larger max_bytes= would store these values."
        if place == "absent":
            return "Not stored: the check gave no values for this layer."
        if place == "not_numbers":
            return "Not stored: this layer's outputs are not numbers."
        if place == "failed":
            return "Not stored: writing the tensors failed during training."
        try:
            return self._read(index, *place[:6])
        except FileNotFoundError:
            elsewhere = "it is not uploaded yet, " if mirror_of(self._folder) else ""
            return (
                f"The file {FOLDER}/{place[0]} is gone: {elsewhere}it was deleted, or it made room "
                "for newer tensors. A larger max_bytes= keeps more."
            )
        except Exception as error:
            # zipfile and NumPy's header parser raise a dozen kinds of error on damaged bytes.
            return f"The stored values can't be read: {brief(error)}."

    def _read(
        self,
        index: int,
        name: str,
        example: int | None,
        channel_axis: int,
        inputs: int,
        has_gradients: bool = False,
        gradient_slice: int | None = None,
    ) -> LayerValues:
        with self._reading(name, str(index)) as read:
            return LayerValues(
                read("reference"),
                read("target"),
                tuple(read(f"input{number}") for number in range(inputs)),
                None if example is None else int(example),
                int(channel_axis),
                (read(GRADIENT_ARRAYS[0]), read(GRADIENT_ARRAYS[1])) if has_gradients else None,
                None if gradient_slice is None else int(gradient_slice),
            )

    @contextlib.contextmanager
    def _reading(self, name: str, group: str) -> Iterator[Callable[[str], Array]]:
        """Open a file, and yield a function that reads the arrays of one row in it."""
        path = self._folder / name
        if not FILE_NAME.fullmatch(name) or self._folder.is_symlink() or path.is_symlink():
            raise ValueError(f"{name!r} is not a plain file of this timeline")
        mirror = mirror_of(path)
        with mirror.open(path) if mirror else open(path, "rb") as stored:
            archive = zipfile.ZipFile(stored)

            def read(key: str) -> Array:
                member = archive.getinfo(f"{group}/{key}.npy")
                if member.compress_type != zipfile.ZIP_STORED:
                    raise ValueError(f"{name} is compressed, so its size has no bound")
                with archive.open(member) as file:
                    array: Array = np.lib.format.read_array(file, allow_pickle=False)
                    return array

            yield read
