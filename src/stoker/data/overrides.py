"""Judge from its source what a DataLoader subclass's `__iter__` does with the batches.

Only the cost of sharding hangs on the verdict, as long as it errs towards `Override.OTHER`: such
a loader is run in full on every rank, which is right whatever it does.
"""

import ast
import dis
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from types import FunctionType

from torch.utils.data import DataLoader

_PARENT = re.compile(
    r"(iter\()?(super\([\w, ]*\)\.__iter__\(\)|[\w.]*DataLoader\.__iter__\(self\))\)?"
)
_ENDLESS = re.compile(r"for \w+ in range\(len\(self\)\):\s+yield next\(self\.\w+\)")
_INTERNALS = ("_get_iterator", "_index_sampler", "_auto_collation")
_JUMPS = (ast.Yield, ast.YieldFrom, ast.Return, ast.Break, ast.Continue, ast.Global, ast.Nonlocal)


class Override(Enum):
    NONE = auto()
    EACH = auto()  # gives one batch for each of DataLoader's, made from that one alone
    ENDLESS = auto()  # takes len(self) batches from an iterator that it keeps, as timm's does
    OTHER = auto()


def judge(kind: type) -> Override:
    if overrides_internals(kind):
        return Override.OTHER
    namespaces = map(vars, _subclasses(kind))
    bodies = [_body(own["__iter__"]) for own in namespaces if "__iter__" in own]
    if not bodies:
        return Override.NONE
    if len(bodies) == 1 and _ENDLESS.fullmatch("\n".join(map(ast.unparse, bodies[0]))):
        return Override.ENDLESS
    return Override.EACH if all(_maps_each(body, kind) for body in bodies) else Override.OTHER


def overrides_internals(kind: type) -> bool:
    return any(name in vars(each) for each in _subclasses(kind) for name in _INTERNALS)


def _subclasses(kind: type) -> tuple[type, ...]:
    return kind.__mro__[: kind.__mro__.index(DataLoader)]


def _body(method: FunctionType) -> list[ast.stmt]:
    """Without its docstring. Empty if the source can't be had, or is not the whole story."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
    except (OSError, TypeError, SyntaxError):
        return []
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        return []
    return function.body[1:] if ast.get_docstring(function) else function.body


def _maps_each(body: list[ast.stmt], kind: type) -> bool:
    around = [statement for statement in body if _is_bookkeeping(statement)]
    core = [statement for statement in body if statement not in around]
    match core:
        case [ast.Return(ast.expr() as batches)] | [ast.Expr(ast.YieldFrom(batches))]:
            return _is_mapped_parent(batches, around, kind)
        case [ast.For(iter=batches, target=target, body=work, orelse=[])]:
            is_one_to_one = _is_parent(batches) and _count_yields(work) == 1
            return is_one_to_one and _is_stateless([target, *work], around, kind)
    return False


def _is_bookkeeping(statement: ast.stmt) -> bool:
    """Such as counting epochs. Any other call might change the dataset for good."""
    match statement:
        case ast.If(test, body, orelse):
            return _calls_little(test) and all(map(_is_bookkeeping, body + orelse))
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.Expr(ast.Call()):
            return _calls_little(statement) and not _contains([statement], *_JUMPS)
    return False


def _calls_little(node: ast.AST) -> bool:
    calls = (ast.unparse(part.func) for part in ast.walk(node) if isinstance(part, ast.Call))
    harmless = ("set_epoch", "hasattr", "getattr", "isinstance", "len", "print")
    return all(call.rpartition(".")[2] in harmless for call in calls)


def _is_parent(node: ast.expr) -> bool:
    return _PARENT.fullmatch(ast.unparse(node)) is not None


def _is_mapped_parent(node: ast.expr, around: list[ast.stmt], kind: type) -> bool:
    match node:
        case ast.GeneratorExp(work, [ast.comprehension(target, batches, [])]):
            return _is_parent(batches) and _is_stateless([target, work], around, kind)
        case ast.Call(ast.Name("map"), [work, batches]):
            return _is_parent(batches) and _is_stateless([work], around, kind)
    return _is_parent(node)


def _count_yields(statements: list[ast.stmt]) -> int | None:
    """None unless every path through the statements yields as often, and runs to their end."""
    total = 0
    for statement in statements:
        match statement:
            case ast.Expr(ast.Yield()):
                counts: set[int | None] = {1}
            case ast.If(_, body, orelse):
                counts = {_count_yields(body), _count_yields(orelse)}
            case ast.With(_, body):
                counts = {_count_yields(body)}
            case _:
                counts = {None if _contains([statement], *_JUMPS) else 0}
        count = counts.pop()
        if counts or count is None:
            return None
        total += count
    return total


def _is_stateless(work: list[ast.AST], around: list[ast.stmt], kind: type) -> bool:
    """Whether nothing in sight is carried from one batch to the next."""
    outer = {node.id for node in _walk(around) if isinstance(node, ast.Name) and _is_stored(node)}
    local = {node.id for node in _walk(work) if isinstance(node, ast.Name) and _is_stored(node)}
    for node in _walk(work):
        match node:
            case ast.Name(name) if name in outer or name in ("next", "super", "setattr"):
                return False
            case ast.Attribute() | ast.Subscript() if _is_stored(node) and _root(node) not in local:
                return False
            case ast.Expr(ast.Call(function)) if _root(function) not in local:
                return False  # called for its effect
            case ast.Attribute(ast.Name("self"), name) if _sets_attributes(kind, name):
                return False
    return True


def _sets_attributes(kind: type, name: str) -> bool:
    method = inspect.getattr_static(kind, name, None)
    return isinstance(method, FunctionType) and any(
        instruction.opname == "STORE_ATTR" for instruction in dis.get_instructions(method)
    )


def _root(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_stored(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (part for node in nodes for part in ast.walk(node))


def _contains(nodes: Iterable[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in _walk(nodes))
