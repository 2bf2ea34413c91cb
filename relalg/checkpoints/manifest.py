"""Reads a manifest's JSON, of which nothing can be taken on trust."""

from __future__ import annotations

from typing import Any, TypeVar

from relalg.staging.errors import DataError

_T = TypeVar("_T")
LARGEST = 2**63 - 1


def damaged(why: str) -> DataError:
    return DataError(f"it is damaged: {why}")


def checked(value: object, kind: type[_T], what: str) -> _T:
    """Check a value's type. The type must be exact, since `True` is an `int`."""
    out_of_range = type(value) is int and not 0 <= value <= LARGEST
    if out_of_range or type(value) is not kind:
        raise damaged(f'"{what}" in its manifest is missing or wrong')
    return value


class Record:
    """A JSON object. Members that this release does not know are ignored."""

    def __init__(self, value: object, what: str) -> None:
        self._members: dict[str, Any] = checked(value, dict, what)

    def has(self, name: str) -> bool:
        return self._members.get(name) is not None

    def get(self, name: str, kind: type[_T]) -> _T:
        return checked(self._members.get(name), kind, name)

    def items(self, name: str, kind: type[_T]) -> list[_T]:
        return [checked(item, kind, name) for item in self.get(name, list)]

    def record(self, name: str) -> Record:
        return Record(self._members.get(name), name)

    def records(self, name: str) -> list[Record]:
        return [Record(item, name) for item in self.get(name, list)]


def pick(items: list[_T], index: object, what: str) -> _T:
    number = checked(index, int, what)
    if number >= len(items):
        raise damaged(f'"{what}" in its manifest leads nowhere')
    return items[number]
