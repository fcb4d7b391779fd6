"""Tells the user's own modules from installed ones, which a worker can import by itself."""

import contextlib
import functools
import sys
import sysconfig
from collections.abc import Iterator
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
    standard, found = sysconfig.get_path("stdlib"), []
    for name in names:
        module, top = sys.modules.get(name), name.partition(".")[0]
        if type(module) is not ModuleType or module.__name__ != name or top in _LIBRARIES:
            continue
        file = str(vars(module).get("__file__"))
        is_installed = "site-packages" in file or "dist-packages" in file
        is_standard = top in sys.stdlib_module_names or file.startswith(standard)
        if file.endswith(".py") and not is_installed and not is_standard:
            found.append(name)
    return found
