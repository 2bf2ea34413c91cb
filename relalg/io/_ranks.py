"""The ranks that write pieces together. Without a communicator, this process is the only one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from relalg.executors.opening import open_communicator
from relalg.staging.errors import DataError

_T = TypeVar("_T")


class Ranks:
    def __init__(self, comm: object) -> None:
        self._channel = open_communicator(comm)
        self.rank, self.size = self._channel.rank, self._channel.size

    @contextmanager
    def call(self, what: str) -> Iterator[None]:
        """A collective call, in which whatever may fail must be done `together`."""
        with self._channel.lockstep():
            self._channel.agree(what)
            yield

    def together(self, attempt: Callable[[], _T]) -> _T:
        return self._channel.together(attempt)

    def on_first(self, attempt: Callable[[], object]) -> None:
        self.together(lambda: None if self.rank else attempt())

    def gather(self, ours: _T) -> list[_T]:
        return self._channel.gather(ours)

    def check_same(self, ours: object, what: str) -> None:
        first, *others = self.gather(ours)

        def check() -> None:
            for rank, other in enumerate(others, 1):
                if other != first:
                    raise DataError(
                        f"{what} is {first} on rank 0, but {other} on rank {rank}. "
                        "All ranks must give the same."
                    )

        self.together(check)
