"""Device arrays, after cupy/_core/core.pyx. NumPy computes, when the stream gets that far."""

import operator

import numpy as np

from .errors import MisuseError
from .machine import api, gpu
from .memory import MemoryPointer, alloc
from .streams import get_current_stream, queue_of

# Those of CuPy's functions that are modelled: no result's shape here depends on the values.
_METHODS = ("sum", "mean", "min", "max", "all", "any", "dot")
FUNCTIONS = (*_METHODS, "where", "copy", "roll", "stack", "zeros_like", "array_equal", "allclose")
TRANSFORMS = tuple(f"{i}{r}fft{n}" for i in ("", "i") for r in ("", "r") for n in ("", "2", "n"))


class ndarray:  # noqa: N801
    __array_priority__ = 100

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        shape = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
        self.dtype = np.dtype(dtype)
        size = int(np.prod(shape))
        self.data = alloc(size * self.dtype.itemsize) if memptr is None else memptr
        self._block = gpu.find(self.data.ptr) if size else None
        if size and not self._block:
            raise MisuseError("an array was made over memory that is not allocated")
        buffer, offset = (
            (self._block.bytes, self.data.ptr - self._block.start) if size else (b"", 0)
        )
        try:
            self._host = np.ndarray(shape, dtype, buffer if size else None, offset, strides)
        except (TypeError, ValueError) as error:
            raise MisuseError(f"an array does not fit its memory: {error}") from None
        if not self._host.flags.aligned:
            raise MisuseError("an array is misaligned")

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    nbytes = property(lambda self: self._host.nbytes)
    itemsize = property(lambda self: self._host.itemsize)
    flags = property(lambda self: _Flags(self._host.flags))
    T = property(lambda self: self._over(self._host.T))
    real = property(lambda self: self._over(self._host.real))
    imag = property(lambda self: self._over(self._host.imag))

    @property
    def __cuda_array_interface__(self):
        described = {key: self._host.__array_interface__[key] for key in ("shape", "typestr")}
        stream = get_current_stream().ptr or 1
        place = {"data": (self.data.ptr, False), "strides": self.strides, "stream": stream}
        return {**described, **place, "version": 3}

    def _over(self, host):
        offset = host.ctypes.data - self.data.mem.ptr if host.size else 0
        return ndarray(host.shape, host.dtype, MemoryPointer(self.data.mem, offset), host.strides)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **kwargs):
        if method != "__call__":
            return NotImplemented
        if out is None:
            return compute(ufunc, *inputs, **kwargs)
        _enqueue(lambda into, *given: ufunc(*given, out=into, **kwargs), out[0], *inputs)
        return out[0]

    def __array_function__(self, function, types, args, kwargs):
        if function is np.asarray:  # by way of `like=`
            return asarray(*args, **kwargs)
        if function is np.shares_memory:
            return function(*_lowered(args, []))
        if function.__name__ not in FUNCTIONS + TRANSFORMS:
            return NotImplemented
        return compute(function, *args, **kwargs)

    def __len__(self):
        return len(self._host)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        if not all(i is None or i is ... or isinstance(i, int | np.integer | slice) for i in index):
            raise NotImplementedError("the stand-in has only basic indexing")
        return self._over(self._host[index if ... in index else (*index, ...)])

    def __setitem__(self, index, value):
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, ndarray | np.generic | int | float | complex):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        _enqueue(lambda into, given: np.copyto(into, given, casting="unsafe"), self[index], value)

    def fill(self, value):
        self[...] = value

    def view(self, dtype):
        return self._over(self._host.view(dtype))

    def transpose(self, *axes):
        return self._over(self._host.transpose(*axes))

    def reshape(self, *shape):
        source = self if self._host.flags.c_contiguous else self.copy()
        return source._over(source._host.reshape(*shape))

    def ravel(self):
        return self.reshape(-1)

    def copy(self):
        return self.astype(self.dtype)

    def astype(self, dtype):
        return compute(lambda host: host.astype(dtype), self)

    def get(self, stream=None, out=None):
        stream = stream or get_current_stream()
        out = np.empty(self.shape, self.dtype) if out is None else _matching(out, self)
        if not out.flags.c_contiguous:
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        with stream:
            source = self if self._host.flags.c_contiguous else self.copy()
        source.data.copy_to_host_async(out.ctypes.data, out.nbytes, stream)
        stream.synchronize()
        return out

    def set(self, arr, stream=None):
        arr = np.ascontiguousarray(_matching(arr, self))
        if not self._host.flags.c_contiguous:
            raise RuntimeError("Cannot set to non-contiguous array")
        self.data.copy_from_host_async(arr.ctypes.data, arr.nbytes, stream)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())


class _Flags:
    def __init__(self, flags):  # CuPy has no `writeable`
        self.c_contiguous, self.f_contiguous = flags.c_contiguous, flags.f_contiguous


def _matching(host, array):
    if not isinstance(host, np.ndarray) or host.dtype != array.dtype:
        raise TypeError(f"only a numpy.ndarray of {array.dtype} will do")
    if host.shape != array.shape:
        raise ValueError(f"Shape mismatch: {host.shape} and {array.shape}")
    return host


def _lowered(value, blocks):
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, list | tuple):
        return type(value)(_lowered(each, blocks) for each in value)
    if not isinstance(value, ndarray):
        return value
    blocks += [value._block] if value._block else []
    return value._host


def _blank(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_blank, value))
    return np.zeros_like(value) if isinstance(value, np.ndarray) else value


def _rehearse(function, *args):
    """Run it on zeros: the host learns shapes, types and their errors at once, but no values."""
    with np.errstate(all="ignore"):
        return function(*_blank(_lowered(args, [])))


@api
def _enqueue(function, *args):
    _rehearse(function, *args)
    blocks = []
    hosts = _lowered(args, blocks)

    def action():
        for block in blocks:
            block.check()
        with np.errstate(all="ignore"):
            function(*hosts)

    gpu.submit(queue_of(None), action)


def compute(function, *args, **kwargs):
    sample = _rehearse(lambda *given: np.asarray(function(*given, **kwargs)), *args)
    result = ndarray(sample.shape, sample.dtype)
    _enqueue(lambda into, *given: np.copyto(into, function(*given, **kwargs)), result, *args)
    return result


def lifted(function):
    """CuPy's version of one of NumPy's functions."""
    return lambda *args, **kwargs: compute(function, *args, **kwargs)


def _add_methods():
    for name in _METHODS:
        setattr(ndarray, name, lifted(getattr(np, name)))
    for name in ("neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
        setattr(ndarray, f"__{name}__", lifted(getattr(operator, name)))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
        forward, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
        setattr(ndarray, f"__{name}__", lifted(forward))
        setattr(ndarray, f"__r{name}__", lambda a, b, f=forward: compute(f, b, a))
        setattr(ndarray, f"__i{name}__", lambda a, b, f=in_place: _enqueue(f, a, b) or a)


_add_methods()


def full(shape, fill_value, dtype=None):
    array = ndarray(shape, dtype or np.asarray(fill_value).dtype)
    array.fill(fill_value)
    return array


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a if dtype is None or a.dtype == dtype else a.astype(dtype)
    host = np.asarray(a, dtype)
    array = ndarray(host.shape, host.dtype)
    array.set(host)
    return array


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)
