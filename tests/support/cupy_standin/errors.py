"""CuPy's exceptions, with its bases and attributes, and one for what CUDA leaves undefined."""

OUT_OF_MEMORY = 2
_NAMES = {  # the runtime's name, and the driver's
    1: ("InvalidValue", "INVALID_VALUE"),
    2: ("MemoryAllocation", "OUT_OF_MEMORY"),
    3: ("InitializationError", "NOT_INITIALIZED"),
    35: ("InsufficientDriver", "INSUFFICIENT_DRIVER"),
    100: ("NoDevice", "NO_DEVICE"),
    101: ("InvalidDevice", "INVALID_DEVICE"),
    200: ("InvalidKernelImage", "INVALID_IMAGE"),
    209: ("NoKernelImageForDevice", "NO_BINARY_FOR_GPU"),
    400: ("InvalidResourceHandle", "INVALID_HANDLE"),
    401: ("IllegalState", "ILLEGAL_STATE"),
    500: ("SymbolNotFound", "NOT_FOUND"),
    600: ("NotReady", "NOT_READY"),
    700: ("IllegalAddress", "ILLEGAL_ADDRESS"),
    702: ("LaunchTimeout", "LAUNCH_TIMEOUT"),
    900: ("StreamCaptureUnsupported", "STREAM_CAPTURE_UNSUPPORTED"),
    901: ("StreamCaptureInvalidated", "STREAM_CAPTURE_INVALIDATED"),
    906: ("StreamCaptureImplicit", "STREAM_CAPTURE_IMPLICIT"),
    908: ("StreamCaptureWrongThread", "STREAM_CAPTURE_WRONG_THREAD"),
}


class MisuseError(AssertionError):
    """A real GPU might give a wrong answer here and say nothing. No product code may catch it."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status
        super().__init__(f"cudaError{_NAMES[status][0]}: status {status}")


class CUDADriverError(RuntimeError):
    def __init__(self, status):
        self.status = status
        super().__init__(f"CUDA_ERROR_{_NAMES[status][1]}: status {status}")


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes ({total:,} are in use).")


class CompileException(Exception):  # noqa: N818
    def __init__(self, msg, source, name, options, backend="nvrtc"):
        super().__init__(msg)
        self.source, self.name, self.options, self.backend = source, name, options, backend

    def get_message(self):
        return self.args[0]
