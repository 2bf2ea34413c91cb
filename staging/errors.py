"""The errors that relalg raises."""

from relalg.staging.source import positions


class RelalgError(Exception):
    """The base of every error that relalg raises."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the user's lines, without the pages of ours between them."""
        quotes = (position.quote() for position in positions(self.__traceback__))
        lines = [quote for quote in quotes if quote not in str(self)]
        return ["Traceback (most recent call last):", *lines, f"{type(self).__name__}: {self}"]


class SchemaError(RelalgError):
    """A class is no valid schema, or does not fit the store."""


class StagingError(RelalgError):
    """A function cannot be staged. Type errors in kernels are of this kind."""


class EffectError(StagingError):
    """A kernel races with itself. The message quotes both lines."""


class DataError(RelalgError):
    """An array, a file or an argument is bad. The store is unchanged."""


class KernelError(RelalgError):
    """A running kernel failed an assert, used a bad index or divided an integer by zero."""


class VerificationError(RelalgError):
    """An operation can break its schema, or a join's index misses a pair that the scan finds."""


class DeviceError(RelalgError):
    """A device is missing or lacks a feature."""


class RestagingWarning(UserWarning):
    """A kernel is compiled again and again, because a value that it treats as constant changes."""


class StaleValueWarning(UserWarning):
    """Code goes on using the old value of something in Python that has changed, or may have."""


class EntrywiseWarning(UserWarning):
    """`log`, `exp` or `sqrt` works on each entry of a square matrix, and is no matrix function."""


for _error in (RelalgError, *RelalgError.__subclasses__(), EffectError):
    _error.__module__ = "relalg"  # tracebacks show the name that users import
RestagingWarning.__module__ = EntrywiseWarning.__module__ = StaleValueWarning.__module__ = "relalg"
