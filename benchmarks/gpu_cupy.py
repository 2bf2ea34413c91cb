"""kernels.cu, launched through CuPy. A step returns once its work is queued.

A step of several kernels is one CUDA graph.
"""

import collections
import functools
from pathlib import Path

import cupy
import numpy as np

VARIANTS = {"heat": ("scatter", "gather")}
BLOCK = 256


@functools.cache
def _module():
    return cupy.RawModule(code=Path(__file__).with_name("kernels.cu").read_text())


def _bind(name, threads, *args, block=(BLOCK,)):
    """A function that launches the kernel. It keeps the arrays alive."""
    kinds = {int: np.int32, float: np.float32}
    args = tuple(kinds[type(a)](a) if type(a) in kinds else a for a in args)
    threads = threads if isinstance(threads, tuple) else (threads,)
    grid = tuple(-(-n // size) for n, size in zip(threads, block, strict=True))
    return functools.partial(_module().get_function(name), grid, block, args)


def _graph(*launches):
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    for each in launches:
        each(stream=stream)
    graph = stream.end_capture()
    return lambda kept=launches: graph.launch()


def _alternating(first, bind):
    """A step that reads one of two arrays and writes the other, and a way to get the newer."""
    second = cupy.empty(first.shape, first.dtype)
    turns = collections.deque([(bind(first, second), first), (bind(second, first), second)])

    def step():
        turns[0][0]()
        turns.rotate()

    return step, lambda: turns[0][1].get()


def _device(array):
    return cupy.asarray(np.ascontiguousarray(array))


def _by_component(array):
    return _device(array.reshape(len(array), -1).T)


def _float4(xyz, w=0):
    return _device(np.column_stack([xyz, np.broadcast_to(np.float32(w), len(xyz))]))


def _padded(row_start, *values):
    """Lists in CSR form as their lengths, and arrays indexed [slot, row] with zeros to spare."""
    degree = np.diff(row_start)
    row = np.repeat(np.arange(len(degree)), degree)
    tables = [np.zeros((degree.max(), len(degree), *v.shape[1:]), v.dtype) for v in values]
    for table, value in zip(tables, values, strict=True):
        table[np.arange(len(row)) - row_start[row], row] = value
    return degree.astype(np.int32), *tables


def springs(d):
    n = len(d["pos"])
    vel = cupy.zeros((3, n), np.float32)
    edges = [_device(a) for a in _padded(d["row_start"], d["nbr"], d["rest_len"])]
    rest = (vel, *edges, d["k"], d["dt"], d["damping"])
    step, pos = _alternating(_float4(d["pos"]), lambda a, b: _bind("springs", n, n, a, b, *rest))
    return step, lambda: {"pos": pos()[:, :3], "vel": vel.get().T}


def heat(d, variant):
    n, edges, verts = len(d["pos"]), d["edges"], _float4(d["pos"], d["temp"])
    if variant == "scatter":
        sums, newer = cupy.zeros((2, n), np.float32), verts.get
        step = _graph(
            _bind("heat_scatter", len(edges), len(edges), n, _device(edges), verts, sums),
            _bind("heat_relax", n, n, verts, sums, d["rate"]),
        )
    else:
        tails, heads = edges.ravel(), edges[:, ::-1].ravel()
        order = np.argsort(tails, kind="stable")
        lists = _padded(np.searchsorted(tails[order], np.arange(n + 1)), heads[order])
        rest = (*map(_device, lists), d["rate"])
        step, newer = _alternating(verts, lambda a, b: _bind("heat_gather", n, n, a, b, *rest))
    return step, lambda: {"temp": newer()[:, 3]}


def jacobi(d):
    u, spare = _device(d["u"]), cupy.empty(d["u"].shape, np.float32)
    rows, (quads, left) = len(u), divmod(u.shape[1], 4)
    assert not left, "a thread takes four cells"
    pair = [
        _bind("sweep", (quads, rows), rows, quads, a, b, block=(32, 8))
        for a, b in ((u, spare), (spare, u))
    ]
    return _graph(*pair * (d["sweeps"] // 2)), lambda: {"u": u.get()}


def fem(d):
    n, count, pos = len(d["pos"]), len(d["tets"]), _float4(d["pos"])
    vel, force = (cupy.zeros((3, n), np.float32) for _ in range(2))
    tets = _device(d["tets"]), _by_component(d["Bm"]), _device(d["volume"])
    step = _graph(
        _bind("tet_forces", count, count, n, *tets, pos, force, d["mu"], d["lam"]),
        _bind("tet_move", n, n, pos, vel, force, d["dt"], d["damping"]),
    )
    return step, lambda: {"pos": pos.get()[:, :3], "vel": vel.get().T}


def mpm(d):
    count, n, dt = len(d["x"]), d["n_grid"], d["dt"]
    state = {"x": _device(d["x"]), "v": _device(d["v"])}
    state |= {"C": cupy.zeros((count, 2, 2), np.float32), "J": cupy.full(count, 1, np.float32)}
    sums, grid = cupy.zeros((3, n, n), np.float32), cupy.empty((n, n, 2), np.float32)
    step = _graph(
        _bind("to_grid", count, count, n, *state.values(), sums, 4 * n * n * dt * d["bulk"]),
        _bind("on_grid", n * n, n, sums, grid, d["wall"], dt * d["gravity"]),
        _bind("to_particles", count, count, n, *state.values(), grid, dt),
    )
    return step, lambda: {name: array.get() for name, array in state.items()}


def skinning(d):
    n = len(d["joint"])
    out, joints = cupy.empty((3, n), np.float32), (_device(d["quat"]), _float4(d["origin"]))
    weights = _device(d["joint"]), _by_component(d["local"]), _device(d["bias"])
    return _bind("skin", n, n, *joints, *weights, out), lambda: {"out": out.get().T}


def cg(d):
    n, m, iterations = len(d["b"]), d["b"].size, d["iterations"]
    _, nbr, blocks = _padded(d["row_start"], d["nbr"], d["blocks"])
    matrix = len(nbr), _device(nbr), _device(blocks.transpose(0, 3, 2, 1))
    inv_diag, b = _by_component(d["inv_diag"]), _by_component(d["b"])
    x, r, p, q = (cupy.empty((3, n), np.float64) for _ in range(4))
    sums = cupy.empty((2, iterations + 1), np.float64)
    launches = [
        functools.partial(sums.data.memset_async, 0, sums.nbytes),
        _bind("cg_begin", m, m, inv_diag, b, x, r, p, sums),
    ]
    for k in range(iterations):
        rz, pq = sums[0, k:], sums[1, k:]
        launches += [
            _bind("cg_multiply", m, n, *matrix, p, q, pq),
            _bind("cg_descend", m, m, inv_diag, p, q, x, r, rz, pq),
            _bind("cg_turn", m, m, inv_diag, r, p, rz),
        ]
    return _graph(*launches), lambda: {"x": x.get().T}


def launch(d):
    x = _device(d["x"])
    return _bind("increment", len(x), len(x), x, block=(32,)), lambda: {"x": x.get()}
