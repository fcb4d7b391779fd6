"""Which tensor files a timeline keeps within `max_bytes`."""

import re
from collections import deque
from collections.abc import Iterator, Mapping

# The writer, its count of files, the step, and what the file holds.
FILE_NAME = re.compile(r"([0-9]+)-([0-9]+)-step[0-9]+-(examples|fault[0-9]+)\.npz")


class Budget:
    """First faults stay, and the oldest examples make room for anything new.

    Args:
        max_bytes: The most that all files may take.
        sizes: The files that are there already, by name.
    """

    def __init__(self, max_bytes: int, sizes: Mapping[str, int]) -> None:
        self.max_bytes = max_bytes
        self._fault_bytes = 0
        self._example_bytes = 0
        self._examples: deque[tuple[str, int]] = deque()
        names = filter(None, map(FILE_NAME.fullmatch, sizes))
        for name in sorted(names, key=lambda name: (int(name[1]), int(name[2]))):
            self.count(name[0], sizes[name[0]])

    def fits(self, size: int) -> bool:
        """Whether there is room, once examples have made way."""
        return self._fault_bytes + size <= self.max_bytes

    def in_the_way(self, size: int) -> Iterator[str]:
        """Name the files to delete for `size` bytes. Each counts until the next is asked for."""
        while self._examples and not self.fits(self._example_bytes + size):
            yield self._examples[0][0]
            self._example_bytes -= self._examples.popleft()[1]

    def count(self, name: str, size: int) -> None:
        if name.endswith("examples.npz"):
            self._examples.append((name, size))
            self._example_bytes += size
        else:
            self._fault_bytes += size
