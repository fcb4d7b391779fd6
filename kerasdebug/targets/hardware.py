"""Names the hardware that a side ran on. Imports no Keras."""

import contextlib
import functools
import platform


@functools.cache
def processor_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as facts:
        for line in facts:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
