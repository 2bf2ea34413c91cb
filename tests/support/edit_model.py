"""Runs an operation's source as plain Python on small states. It shares nothing with relalg.

A state maps each table's name to its rows by index. A row is a dictionary; a key is (table, index).
"""

import itertools
from types import SimpleNamespace

KEYS = {"src": "Links", "dst": "Links", "next": "Nodes", "tail": "Pairs", "head": "Pairs"}
BLANK = {"Nodes": {"next": None, "flag": False}, "Links": {"src": None, "dst": None}}


class StopError(Exception):
    pass


class Handle:
    def __init__(self, model, key):
        vars(self).update(model=model, key=key)

    def __eq__(self, other):
        return other is not None and self.key == other.key

    def __getattr__(self, name):
        value = self.model.row(self.key)[name]
        return Handle(self.model, value) if isinstance(value, tuple) else value

    def __setattr__(self, name, value):
        model, value = self.model, getattr(value, "key", value)
        if self.key in model.made:
            model.made[self.key][name] = value
        else:
            model.writes.setdefault((self.key, name), {}).setdefault(model.turn, []).append(value)


class Query:
    def __init__(self, model, table, keys):
        self.model, self.table, self.keys = model, table, keys

    def __and__(self, other):
        return Query(self.model, self.table, self.keys + other.keys)

    def found(self):
        rows = self.model.state[self.table].items()
        return [i for i, row in rows if all(row[name] == key for name, key in self.keys)]

    def __len__(self):
        return len(self.found())

    def __iter__(self):
        outer = self.model.turn
        try:
            for i in self.found():
                self.model.turn = object()
                yield Handle(self.model, (self.table, i))
        finally:
            self.model.turn = outer


class Model:
    """The source defines `edit`, and perhaps `pairs` and invariants named `rule_TABLE_...`."""

    def __init__(self, source):
        self.names = {
            "new": lambda table: self.make(table.name, BLANK[table.name]),
            "clone": lambda row: self.make(row.key[0], self.row(row.key)),
            "delete": lambda row: self.deleted.add(row.key),
            "emit": self.emit,
            "abort": self.abort,
            "row_id": lambda row: row.key[1],
            **dict.fromkeys(["operation", "viewdef", "invariant"], lambda body: body),
        }
        for table in set(KEYS.values()):
            fields = {name: self.field(name) for name in KEYS if KEYS[name] == table}
            self.names[table] = SimpleNamespace(name=table, **fields)
        exec("from __future__ import annotations\n" + source, self.names)
        self.rules = {name: body for name, body in self.names.items() if name.startswith("rule_")}

    def field(self, name):
        return SimpleNamespace(inverse=lambda row: Query(self, KEYS[name], [(name, row.key)]))

    def row(self, key):
        return self.made[key] if key in self.made else self.state[key[0]][key[1]]

    def make(self, table, values):
        key = table, 100 + len(self.made)
        self.made[key] = dict(values)
        return Handle(self, key)

    def emit(self, _):
        self.emitted.append(SimpleNamespace())
        return self.emitted[-1]

    def abort(self):
        raise StopError

    def enter(self, state):
        """Take on a state, and give the name of an invariant that it breaks."""
        self.state, self.made, self.emitted, self.turn = state, {}, [], None
        for i in state["Links"] if "pairs" in self.names else ():
            self.names["pairs"](Handle(self, ("Links", i)))
        pairs = sorted({(pair.tail.key, pair.head.key) for pair in self.emitted})
        state["Pairs"] = {pair: {"tail": pair[0], "head": pair[1]} for pair in pairs}
        for name, rule in self.rules.items():
            table = name.split("_")[1]
            try:
                for i in state[table]:
                    rule(Handle(self, (table, i)))
            except (AssertionError, AttributeError):
                return name
        return None

    def fault(self, state, a, b):
        """What goes wrong from a state that has been entered.

        "overwrite" is for two writes in one turn of a loop, which conflict or not by how the row
        is named. This model cannot see that.
        """
        self.state, self.made, self.writes, self.deleted, self.turn = state, {}, {}, set(), None
        try:
            self.names["edit"](Handle(self, a), b and Handle(self, b))
        except (StopError, AssertionError, AttributeError):
            return None
        rows = {(t, i): dict(row) for t in BLANK for i, row in state[t].items()} | self.made
        rows = {key: row for key, row in rows.items() if key not in self.deleted}
        doubt = None
        for (key, name), turns in self.writes.items():
            if key in rows:
                if len({values[-1] for values in turns.values()}) > 1:
                    return "conflict"
                if any(len(set(values)) > 1 for values in turns.values()):
                    doubt = "overwrite"
                rows[key][name] = next(iter(turns.values()))[-1]
        for row in rows.values():
            if any(name != "next" and value is None for name, value in row.items()):
                return "unset"
            if any(value in self.deleted for value in row.values()):
                return "dangling"
        after = {t: {i: row for (table, i), row in rows.items() if table == t} for t in BLANK}
        return self.enter(after) or doubt


def choices(nodes, links, fields):
    """For each row of a state of this size, all that it may be."""
    keys = [("Nodes", i) for i in range(nodes)]
    nexts = [None, *keys] if "next" in fields else [None]
    flags = [False, True] if "flag" in fields else [False]
    a_node = [{"next": key, "flag": flag} for key in nexts for flag in flags]
    a_link = [{"src": src, "dst": dst} for src in keys for dst in keys]
    return [a_node] * nodes + [a_link] * links


def state_of(rows, nodes):
    return {"Nodes": dict(enumerate(rows[:nodes])), "Links": dict(enumerate(rows[nodes:]))}


def small_states(fields, dice):
    """Every state with up to two rows a table, every graph of three nodes and links, and others."""
    sizes = [(1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (2, 2)]
    for nodes, links in sizes + [(3, 1), (3, 2), (3, 3)] * (not fields):
        for rows in itertools.product(*choices(nodes, links, fields)):
            yield state_of(rows, nodes)
    for _ in range(150):
        nodes = dice.randint(2, 4)
        rows = [dice.choice(each) for each in choices(nodes, dice.randint(1, 5), fields)]
        yield state_of(rows, nodes)
