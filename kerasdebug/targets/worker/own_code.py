"""Tells the user's own modules from installed ones, which a worker can import by itself."""

import contextlib
import csv
import functools
import importlib.metadata
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import cloudpickle

# These may be installed from a checkout.
_LIBRARIES = ("kerasdebug", "keras", "tensorflow", "jax", "jaxlib", "torch", "numpy", "cloudpickle")


@contextlib.contextmanager
def own_code_by_value() -> Iterator[None]:
    """Pickle the user's code itself: importing its module again might train, or write files."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as undo:
        for name in _own_modules(tuple(sys.modules)):
            if name not in registered and (module := sys.modules.get(name)):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


@functools.lru_cache(maxsize=1)
def _own_modules(names: tuple[str, ...]) -> list[str]:
    """Return those of these loaded modules whose Python file no installer put in place."""
    standard, found = Path(sysconfig.get_path("stdlib")), []
    installed_files = functools.cache(_installed_files)
    for name in names:
        module, top = sys.modules.get(name), name.partition(".")[0]
        if type(module) is not ModuleType or module.__name__ != name or top in _LIBRARIES:
            continue
        file = Path(str(vars(module).get("__file__")))
        if file.suffix != ".py" or top in sys.stdlib_module_names:
            continue
        # A system's package manager fills these folders too, and may leave no list of files.
        if {"site-packages", "dist-packages"} & {*file.parts} or file.is_relative_to(standard):
            continue
        if not any(file in installed_files(folder) for folder in file.parents):
            found.append(name)
    return found


def _installed_files(folder: Path) -> set[Path]:
    """Return the files that an installer lists in a folder, as after `pip install --target`.

    Not `Distribution.files`, which also reads the `.egg-info` of the user's own checkout.
    """
    packages = importlib.metadata.distributions(path=[str(folder)])
    lines = (line for each in packages for line in (each.read_text("RECORD") or "").splitlines())
    return {folder / row[0] for row in csv.reader(lines) if row}
