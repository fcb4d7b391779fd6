"""What kerasdebug uses of torch's private attributes."""

from typing import Any


def times_written(tensor: Any) -> int:
    """Return a number that grows whenever a tensor is changed in place."""
    return int(tensor._version)


def module_attributes(module: Any, blank: Any) -> dict[str, Any]:
    """Return what was set on an `nn.Module`, without the bookkeeping that a `blank` one has too.

    Torch keeps submodules, parameters and buffers in tables of its own, so they are added.
    """
    bookkeeping = vars(blank).keys() - {"training"}  # A layer may set and read that.
    plain = {name: value for name, value in vars(module).items() if name not in bookkeeping}
    return {**plain, **module._modules, **module._parameters, **module._buffers}
