"""Time and bandwidth by kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from relalg.backends.memory import Meter


@dataclass(frozen=True)
class Timing:
    """`bytes` counts each value that a launch reads, and each that it writes, once."""

    launches: int
    seconds: float
    bytes: int

    @property
    def bandwidth(self) -> float:
        """In bytes a second."""
        return self.bytes / self.seconds if self.seconds else 0.0


class Profile(Mapping[str, Timing]):
    """A `Timing` for each kernel's name, the slowest first. Print it for a table."""

    def __init__(self, meters: Mapping[tuple[str, int, int], Meter]) -> None:
        found: dict[str, Timing] = {}
        for (name, traffic, turns), meter in meters.items():
            launches, old = int(meter.words[0, 1]) * turns, found.get(name, Timing(0, 0, 0))
            if launches:
                seconds = old.seconds + int(meter.words[:, 0].sum()) / 1e9
                moved = old.bytes + launches * traffic
                found[name] = Timing(old.launches + launches, seconds, moved)
        self._timings = dict(sorted(found.items(), key=lambda item: -item[1].seconds))

    def __getitem__(self, name: str) -> Timing:
        return self._timings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._timings)

    def __len__(self) -> int:
        return len(self._timings)

    def __repr__(self) -> str:
        width, total = max(map(len, ["kernel", *self])), sum(t.seconds for t in self.values())
        lines = [f"{'kernel':{width}}   launches    total ms     each ms   share     GB/s"]
        lines += [
            f"{name:{width}} {t.launches:10,} {t.seconds * 1e3:11.3f} "
            f"{t.seconds * 1e3 / t.launches:11.4f} {t.seconds / (total or 1):7.0%} "
            f"{t.bandwidth / 1e9:8.1f}"
            for name, t in self.items()
        ]
        if self and not total:
            lines.append("A GPU's launches are timed only in a Store(..., synchronous=True).")
        return "\n".join(lines)
