"""Makes the file of a cured model, and checks that very file."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras

from kerasdebug.capture.calls import Call, Trace
from kerasdebug.capture.generators import copied_generators
from kerasdebug.capture.subject import Subject
from kerasdebug.checker.compare import check_once, compare
from kerasdebug.checker.options import Options
from kerasdebug.diff.report import Report
from kerasdebug.errors import ReloadFailed, brief
from kerasdebug.targets.precision import own_policy, policies_set
from kerasdebug.targets.request import Request
from kerasdebug.targets.words import Words
from kerasdebug.targets.worker.reloaded import save_model


def check_tflite_file(model: Any, x: Any, content: bytes) -> Report:
    """Return the report of a converted model, read from a file as it will be shipped."""
    with tempfile.TemporaryDirectory(prefix="kerasdebug") as folder:
        path = Path(folder, "cured.tflite")
        path.write_bytes(content)
        return compare(model, x, path)


def keras_file(subject: Subject, policies: Mapping[int, str]) -> tuple[bytes, Any]:
    """Return the `.keras` file of the model under these policies, and the model that it loads as.

    Raises:
        ReloadFailed: No file can hold it.
    """
    with tempfile.TemporaryDirectory(prefix="kerasdebug") as folder:
        path = Path(folder, "cured.keras")
        with policies_set(subject.layers, policies):
            custom = save_model(subject, path)
        try:
            with copied_generators(), _default_policy(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                # The only code in the file is that of the model which is already running.
                load = partial(keras.saving.load_model, path, custom, safe_mode=False)
                # The first file still states the dtypes that its tensors had before the cure.
                load().save(path)
                loaded = load()
        except Exception as error:
            raise ReloadFailed(f"The saved model doesn't load again ({brief(error)}).") from error
        return path.read_bytes(), loaded


@contextlib.contextmanager
def _default_policy() -> Iterator[None]:
    """A new process will load the file, and knows nothing of this one's global policy."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def require_policies(calls: Mapping[str, Call], policies: Mapping[int, str], loaded: Trace) -> None:
    """Raise `ReloadFailed` if a layer of the loaded model has another policy than it was given."""
    # By their order, since a layer that its parent makes gets a new automatic name.
    for call, twin in zip(calls.values(), loaded.calls.values(), strict=False):
        wanted = None if call.is_graph else policies.get(id(call.operation))
        if wanted and (found := own_policy(twin.operation)) != wanted:
            raise ReloadFailed(
                f"A .keras file loads {call.operation.name!r} in {found} and not in {wanted}, "
                "since it holds no dtype for a layer that your own code makes. In that code, give "
                "dtype='float32' to the layers to keep, and dtype=self.dtype_policy to the others."
            )


def check_keras_file(model: Any, x: Any, y: Any, words: Words, loaded: Any) -> Report:
    """Return the report of the loaded model, in which each layer has the file's policy."""
    options, reference = Options.parse(None, (), 1.0, None, None), Request(Words())
    words = replace(words, precision=None)
    here = Words() if words.backend else words
    report, _ = check_once(model, x, (reference, Request(here, loaded)), options, y)
    if report.ok and (words.backend or y is not None):
        # Only one model can go to another backend, or have the rest of its step checked.
        report, _ = check_once(loaded, x, (reference, Request(words)), options, y)
    return report
