"""Writes modules that keep a number in nested Python objects, and read it by chosen routes."""

from typing import NamedTuple

PRELUDE = """
import array, collections, contextvars, copy, ctypes, dataclasses, enum, functools, importlib
import itertools, json, operator, os, pickle, sys, threading, types, typing, weakref
import numpy as np

@dataclasses.dataclass
class Data:
    v: object
    other: int = 0
    def get(self): return self.v
    @property
    def shown(self): return self.v
    def __call__(self): return self.v
    def __neg__(self): return self.v
    def __enter__(self): return self.v
    def __exit__(self, *error): pass

class Derived(Data):
    def get(self): return super().get()

class Slotted:
    __slots__ = ("v", "__weakref__")
    def __init__(self, v): self.v = v

class Forwarding:
    def __init__(self, v): self.__dict__["held"] = {"v": v}
    def __getattr__(self, name):
        if name not in self.held: raise AttributeError(name)
        return self.held[name]

class Boxed:
    def __get__(self, owner, cls): return [owner.held]

class Described:
    box = Boxed()
    def __init__(self, v): self.held = v

class Position(Slotted):
    def __index__(self): return int(self.v)

class Keyed(collections.UserDict): pass
class Pair(typing.NamedTuple):
    first: list
    second: int = 0

def as_class(v): return type("Held", (), {"v": v, "get": classmethod(lambda cls: cls.v)})
def as_closure(v): return lambda: v
def as_default(v): return lambda v=v: v
def as_keyword(v): return lambda *, v=v: v
def as_variable(v):
    variable = contextvars.ContextVar("v")
    variable.set(v)
    return variable
def as_local(v):
    local = threading.local()
    local.v = v
    return local
def as_module(v):
    module = types.ModuleType("held")
    module.v = v
    return module
def as_weak(v):
    kept = Slotted(v)
    return kept, weakref.ref(kept)

def take(v, **others): return v
def first(v, *others): return v
def by_match(x):
    match x:
        case Data(v=v) | {"v": v} | [v, *_]: return v
def by_alias(x):
    y = x
    print(end=f'{y.other}'[:0])
    return y.v
def by_with(x):
    with x as v: return v
def by_unpacking(x):
    v, *_ = x
    return v
def by_loop(x):
    for v in x: return v
def by_yield(x): yield from x
def by_class(x):
    class Inner:
        v = x.v
    return Inner.v
def by_extending(x):
    items = []
    items += x
    return items[0]
def by_raising(x):
    try: raise KeyError(*x)
    except KeyError as error: return error.args[0]
def by_import():
    from captured_settings import v
    return v
def by_whole_import():
    import captured_settings
    return captured_settings.v
@functools.singledispatch
def dispatched(_): return None
"""


class Holder(NamedTuple):
    """Source text, in which `$` is the holder, or in `make` what it holds, and `V` a new value."""

    make: str
    reads: list[str]
    write: str


_ATTRIBUTE = ["$.v", "getattr($, 'v')", "getattr($, 'v', 0)", "operator.attrgetter('v')($)"]
_ATTRIBUTE += ["by_class($)"]
_INSTANCE = [*_ATTRIBUTE, "vars($)['v']", "$.__dict__['v']", "take(**vars($))"]
_DATA = [
    *_INSTANCE, "$.get()", "$.shown", "$()", "(-$)", "by_with($)", "by_match($)", "copy.copy($).v",
    "dataclasses.replace($).v", "operator.methodcaller('get')($)", "functools.partial($.get)()",
    "next(map(Data.get, [$]))", "types.SimpleNamespace(x=$).x.v", "Pair([$]).first[0].v",
    "Data($).v.v", "sorted([$], key=id)[0].v", "($ or 0).v", "by_alias($)",
]  # fmt: skip
_MAPPING = [
    "$['v']", "$.get('v')", "take(**$)", "{**$}['v']", "dict($)['v']", "next(iter($.values()))",
    "[v for k, v in $.items()][0]", "operator.itemgetter('v')($)", "by_match($)",
    "collections.ChainMap($)['v']", "types.MappingProxyType($)['v']",
]  # fmt: skip
_DICT = [*_MAPPING, "($ | {})['v']", "$.copy()['v']", "by_loop($.values())"]
_SEQUENCE = [
    "$[0]", "$[-2]", "first(*$)", "by_unpacking($)", "by_loop($)", "[*$][0]", "tuple($)[0]",
    "next(by_yield($))", "list(reversed($))[1]", "next(zip($, $))[0]", "next(enumerate($))[1]",
    "next(itertools.chain($))", "by_raising($)", "[v for v in $][0]",
    "functools.reduce(lambda a, b: a, $)",
]  # fmt: skip
_LIST = [*_SEQUENCE, "$[:1][0]", "($ + [])[0]", "($ * 2)[2]", "$.copy()[0]", "by_match($)"]
_LIST += ["by_extending($)"]

HOLDERS = [
    Holder("Data($)", _DATA, "$.v = V"),
    Holder("Derived($)", _DATA, "$.__dict__['v'] = V"),
    Holder("Slotted($)", [*_ATTRIBUTE, "copy.copy($).v"], "$.v = V"),
    Holder("types.SimpleNamespace(v=$)", _INSTANCE, "$.v = V"),
    Holder("Forwarding($)", _ATTRIBUTE, "$.held['v'] = V"),
    Holder("Described($)", ["$.box[0]"], "$.held = V"),
    Holder("as_class($)", [*_ATTRIBUTE, "$.get()", "vars($)['v']"], "$.v = V"),
    Holder("as_module($)", _INSTANCE, "$.v = V"),
    Holder("as_local($)", ["$.v", "getattr($, 'v')"], "$.v = V"),
    Holder("as_closure($)", ["$()", "operator.call($)"], "$.__closure__[0].cell_contents = V"),
    Holder("as_default($)", ["$()", "functools.partial($)()"], "$.__defaults__ = (V,)"),
    Holder("as_keyword($)", ["$()"], "$.__kwdefaults__['v'] = V"),
    Holder("as_variable($)", ["$.get()"], "$.set(V)"),
    Holder("as_weak($)", ["$[1]().v"], "$[0].v = V"),
    Holder("functools.partial(take, v=$)", ["$()", "$.keywords['v']"], "$.keywords['v'] = V"),
    Holder("{'v': $}", _DICT, "$['v'] = V"),
    Holder("collections.OrderedDict(v=$)", _DICT, "$['v'] = V"),
    Holder("collections.defaultdict(int, v=$)", _DICT, "$['v'] = V"),
    Holder("collections.ChainMap({}, {'v': $})", _MAPPING, "$.maps[1]['v'] = V"),
    Holder("Keyed(v=$)", _MAPPING, "$['v'] = V"),
    Holder("[$, 0]", _LIST, "$[0] = V"),
    Holder("collections.deque([$, 0])", _SEQUENCE, "$[0] = V"),
    Holder("Pair([$])", ["$.first[0]", "$[0][0]", "$._asdict()['first'][0]"], "$[0][0] = V"),
]
# These hold only the number itself, or read it only where it is one.
INNERMOST = [
    Holder("np.array([$, 0])", [*_SEQUENCE, "$.sum()", "($ @ [1, 1])", "$.T[:1][0]"], "$[0] = V"),
    Holder("np.diag([$] * 4)", ["$[1, 1]", "$[2][2]", "np.trace($) / 4"], "$[...] = np.eye(4) * V"),
    Holder("np.full(20_000, $)", ["$[7]", "$.max()", "sum(v for v in $[:16]) / 16"], "$[:] = V"),
    Holder("[$] * 16", ["sum($[i] for i in range(16)) / 16", "np.mean($)"], "$[:] = [V] * 16"),
    Holder("np.array([($, 0)], 'f8,i4')[0]", ["$['f0']", "$[0]", "$.item()[0]"], "$['f0'] = V"),
    Holder("np.ma.array([$, 50], mask=[0, 1])", ["$.sum()"], "$[1] = V; $.mask = [1, 0]"),
    Holder("type('Constants', (), {'v': $})", ["$().v"], "$.v = V"),
    Holder("Position($)", ["list(range(50))[$]", "np.arange(50)[$]"], "$.v = V"),
    Holder("array.array('d', [$, 0])", _SEQUENCE, "$[0] = V"),
    Holder("bytearray([int($), 0])", _SEQUENCE, "$[0] = int(V)"),
    Holder("ctypes.c_double($)", ["$.value"], "$.value = V"),
    Holder("{$}", ["by_loop($)", "sum($)", "min($)"], "$.clear(); $.add(V)"),
    Holder("[0] * int($)", ["len($)", "$.count(0)", "sum(1 for _ in $)"], "$[:] = [0] * int(V)"),
    Holder(
        "{$: 0}", ["sum(k for k in range(50) if k in $)", "by_loop($)"], "$.clear(); $[V] = 0"
    ),
    Holder(
        "Data($)",
        [
            "dataclasses.astuple($)[0]", "dataclasses.asdict($)['v']", "copy.deepcopy($).v",
            "pickle.loads(pickle.dumps(vars($)))['v']", "json.loads(json.dumps(vars($)))['v']",
            "float('{0.v}'.format($))", 'float(f"{ $ }"[7:-10])', "float(repr($)[7:-10])",
            "float(('%s' % $)[7:-10])", "sum(k for k in range(50) if $ == Data(k))",
        ],
        "$.v = V",
    ),
    Holder(
        "types.SimpleNamespace(**{f'k{int($)}': 0})",
        ["sum(k for k in range(50) if hasattr($, f'k{k}'))", "int(dir($)[-1][1:])"],
        "vars($).clear(); setattr($, f'k{int(V)}', 0)",
    ),
]  # fmt: skip
ROOTS = [
    Holder("root = $", ["root"], "globals()['root'] = V"),
    Holder(
        "sys.modules['captured_settings'] = as_module($)",
        [
            "by_import()", "by_whole_import()", "sys.modules['captured_settings'].v",
            "importlib.import_module('captured_settings').v",
        ],
        "sys.modules['captured_settings'].v = V",
    ),
]  # fmt: skip
CALLERS = [
    "read = inner",
    "def read(): return inner()",
    "read = functools.lru_cache(maxsize=0)(inner)",
    "dispatched.register(int, lambda _: inner())\ndef read(): return dispatched(1)",
    "def read(): return next(itertools.starmap(inner, [()]))",
    "def read(): return max([0], key=lambda _: 0) + np.vectorize(lambda _: inner())(0).item()",
]


def module_text(holders, reads, caller):
    """A module whose `read()` goes through these holders, outermost first.

    Its `change(depth, number)` changes one holder in place, and makes new ones inside it.
    """

    def made(inner, number):
        for holder in reversed(inner):
            number = holder.make.replace("$", number)
        return number

    lines, route, plain = [PRELUDE, made(holders, "1.0"), "def change(depth, number):"], "", ""
    for depth, (holder, read) in enumerate(zip(holders, reads, strict=True)):
        write = holder.write.replace("V", made(holders[depth + 1 :], "number"))
        lines.append(f"    if depth == {depth}: {write.replace('$', plain)}")
        route, plain = read.replace("$", route), holder.reads[0].replace("$", plain)
    return "\n".join([*lines, f"def inner(): return {route}", caller, ""])
