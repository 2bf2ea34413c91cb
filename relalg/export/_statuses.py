"""What a library's functions return, and the errors that those codes stand for."""

from __future__ import annotations

from enum import IntEnum

from relalg.staging.errors import (
    DataError,
    DeviceError,
    KernelError,
    RelalgError,
    VerificationError,
)


class Status(IntEnum):
    """The numbers are part of every exported header, so they never change."""

    OK = 0
    DATA_ERROR = 1
    KERNEL_ERROR = 2
    DEVICE_ERROR = 3
    STOPPED = 4
    VERIFICATION_ERROR = 5


ERRORS: dict[Status, type[RelalgError]] = {
    Status.DATA_ERROR: DataError,
    Status.KERNEL_ERROR: KernelError,
    Status.DEVICE_ERROR: DeviceError,
    Status.STOPPED: KernelError,
    Status.VERIFICATION_ERROR: VerificationError,
}


def status_of(error: type[RelalgError]) -> Status:
    return next((status for status, kind in ERRORS.items() if kind is error), Status.KERNEL_ERROR)
