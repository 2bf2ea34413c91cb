"""Hands terms to z3. It uses the C interface, which is many times faster than the classes."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Literal

import z3

from relalg.proofs import terms
from relalg.proofs.terms import BOOL, INT, Sort, Term, Uninterpreted

Answer = Literal["sat", "unsat", "unknown"]


class Z3Solver:
    """A solver with a budget of effort. It has a z3 context of its own, so that no answer depends
    on other proofs or threads."""

    def __init__(self, effort: int) -> None:
        self.effort = effort  # what is left, in z3's own units, which do not depend on the machine
        self._context = z3.Context()
        self._c = self._context.ref()
        self._made: dict[Term, z3.Ast] = {}
        self._sorts: dict[Sort, z3.SortRef] = {
            BOOL: z3.BoolSort(self._context),
            INT: z3.IntSort(self._context),
        }
        self._functions: dict[Uninterpreted, z3.FuncDeclRef] = {}
        self._constants: dict[Sort, list[Term]] = {}
        self._spent = 0
        self._kept: list[z3.Ast] = []
        weakref.finalize(self, _release, self._context, self._kept).atexit = False

    def check(self, formulas: Iterable[Term], most: int, **options: bool) -> Answer:
        """Whether the formulas can all hold, at an effort of `most` or less."""
        if self.effort <= 0:
            return "unknown"
        solver = z3.SimpleSolver(ctx=self._context)
        for name, value in {"rlimit": min(most, self.effort), "random_seed": 0, **options}.items():
            solver.set(name, value)
        solver.set("ctrl_c", False)  # its handler is one for the process, and would hide the key
        for formula in formulas:
            z3.Z3_solver_assert(self._c, solver.solver, self._translate(formula))
        for constants in self._constants.values():
            array = _array([self._made[each] for each in constants])
            distinct = self._keep(z3.Z3_mk_distinct(self._c, len(constants), array))
            z3.Z3_solver_assert(self._c, solver.solver, distinct)
        answer = solver.check()
        spent = solver.statistics().get_key_value("rlimit count")
        self.effort, self._spent = self.effort - (spent - self._spent), spent
        if answer == z3.sat:
            self._model = solver.model()
            return "sat"
        return "unsat" if answer == z3.unsat else "unknown"

    def value(self, term: Term) -> Term:
        """Evaluate a Bool or an Int in the last model."""
        expression = z3.ExprRef(self._translate(term), self._context)
        found = self._model.eval(expression, model_completion=True)
        return (
            terms.truth(z3.is_true(found)) if term.sort == BOOL else terms.number(found.as_long())
        )

    def _sort(self, sort: Sort) -> z3.SortRef:
        if sort not in self._sorts:
            self._sorts[sort] = z3.DeclareSort(f"s{len(self._sorts)}", self._context)
        return self._sorts[sort]

    def _keep(self, made: z3.Ast) -> z3.Ast:
        z3.Z3_inc_ref(self._c, made)
        self._kept.append(made)
        return made

    def _translate(self, root: Term) -> z3.Ast:
        made = self._made
        for term in terms.below([root], lambda term: term not in made):
            if term not in made:
                made[term] = self._keep(self._make(term, [made[arg] for arg in term.args]))
        return made[root]

    def _make(self, term: Term, args: list[z3.Ast]) -> z3.Ast:
        c = self._c
        match term.op:
            case "const" if term.sort == BOOL:
                return z3.Z3_mk_true(c) if term.data else z3.Z3_mk_false(c)
            case "const" if term.sort == INT:
                return z3.Z3_mk_numeral(c, str(term.data), self._sort(INT).ast)
            case "const" | "variable":
                if term.op == "const":
                    self._constants.setdefault(term.sort, []).append(term)
                return z3.Z3_mk_fresh_const(c, "x", self._sort(term.sort).ast)
            case "apply":
                if term.data not in self._functions:
                    sorts = [self._sort(each.sort) for each in (*term.args, term)]
                    self._functions[term.data] = z3.Function(f"f{len(self._functions)}", *sorts)
                return z3.Z3_mk_app(c, self._functions[term.data].ast, len(args), _array(args))
            case "exists":
                bound = _array([self._made[each] for each in term.data])
                return z3.Z3_mk_exists_const(c, 1, len(term.data), bound, 0, None, args[0])
            case "add" | "sub" if term.data:
                return self._translate(_wrapped(term))
            case "and" | "or" | "add" | "sub":
                return _OF_MANY[term.op](c, len(args), _array(args))
        return _OF_FEW[term.op](c, *args)


_OF_MANY = {"and": z3.Z3_mk_and, "or": z3.Z3_mk_or, "add": z3.Z3_mk_add, "sub": z3.Z3_mk_sub}
_OF_FEW = {"not": z3.Z3_mk_not, "ite": z3.Z3_mk_ite, "eq": z3.Z3_mk_eq, "less": z3.Z3_mk_lt}


def _release(context: z3.Context, kept: list[z3.Ast]) -> None:
    """Free the terms. A context that is left to do so goes over all of them once for each level of
    nesting."""
    for each in kept:
        z3.Z3_dec_ref(context.ref(), each)


def _array(items: Sequence[z3.Ast]) -> object:
    return (z3.Ast * len(items))(*items)


def _wrapped(term: Term) -> Term:
    kind, whole = term.data, terms.arithmetic(term.op, term.args[0], term.args[1])
    period = terms.number(1 << kind.bits)
    is_low = terms.less(whole, terms.number(kind.lowest))
    is_high = terms.less(terms.number(kind.highest), whole)
    raised, lowered = (terms.arithmetic(op, whole, period) for op in ("add", "sub"))
    return terms.ite(is_low, raised, terms.ite(is_high, lowered, whole))


def with_axioms(formulas: Iterable[Term], *, details: bool) -> list[Term]:
    """The formulas, and what is known of the symbols in them."""
    found = dict.fromkeys(formulas)
    pending, seen = list(found), set[Term]()
    while pending:
        new = [term for term in terms.below(pending, lambda t: t not in seen) if term not in seen]
        seen.update(new)
        symbols = dict.fromkeys(term.data for term in new if term.op == "apply")
        axioms = dict.fromkeys(a for x in symbols for a in x.axioms + x.details * details)
        pending = [axiom for axiom in axioms if axiom not in found]
        found |= axioms
    return list(found)
