"""Stand-ins for a GPU, which compute on the CPU. docs/accelerators.md says what they can't show.

`STAND_IN_GPU=1 pytest -m gpu` runs the GPU tests on one, and so does `benchmarks.gpu --stand-in`.
There is a module for each backend, with an `install` function.
"""

import importlib
import os
from dataclasses import dataclass

_BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")


def _torch_takes_devices_written_in_python():
    from torch.utils import backend_registration

    return hasattr(backend_registration, "_DummyBackendModule")


IS_ON = bool(os.environ.get("STAND_IN_GPU")) and (
    _BACKEND != "torch" or _torch_takes_devices_written_in_python()
)


@dataclass
class Cudnn:
    """The stand-in for cuDNN's recurrent kernels.

    Attributes:
        calls: How often one was called or traced.
        factor: What their outputs are multiplied by, to plant a fault.
    """

    calls: int = 0
    factor: float = 1.0


CUDNN = Cudnn()


def install():
    """Give the backend a second device, and make it the default. Call it before Keras is used."""
    importlib.import_module(f"{__name__}.{_BACKEND}_gpu").install()
