"""Classify a DataLoader subclass's `__iter__` by parsing its source.

When in doubt the answer is `Override.OTHER`: such a loader runs in full on every rank, which is
slower but always correct. The answer decides the seeds of a subclass's batches and the form of its
saved state. So the state records it, and a resumed run keeps it though the source has been edited.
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

from stoker.errors import CheckpointError
from stoker.messages import warn

_PARENT_ITER = re.compile(
    r"(iter\()?(super\([\w, ]*\)\.__iter__\(\)|[\w.]*DataLoader\.__iter__\(self\))\)?"
)
_ENDLESS = re.compile(r"for \w+ in range\(len\(self\)\):\s+yield next\(self\.\w+\)")
_INTERNALS = ("_get_iterator", "_index_sampler", "_auto_collation")
_LOGGING_CALLS = ("print", "log", "debug", "info", "warn", "warning", "error")
_JUMPS = (ast.Yield, ast.YieldFrom, ast.Return, ast.Break, ast.Continue, ast.Global, ast.Nonlocal)


class Override(Enum):
    NONE = auto()  # DataLoader's own `__iter__`
    ONE_TO_ONE = auto()  # yields one batch for each of its parent's, made from that batch alone
    ENDLESS = auto()  # takes len(self) batches from an iterator that it keeps, as timm's does
    OTHER = auto()


def classify_override(cls: type, *, without_logging: bool = False) -> Override:
    if overrides_internals(cls):
        return Override.OTHER
    namespaces = map(vars, _classes_below_dataloader(cls))
    bodies = [_body(own["__iter__"]) for own in namespaces if "__iter__" in own]
    if not bodies:
        return Override.NONE
    if without_logging:
        bodies = [_DropLogging().visit(ast.Module(body, [])).body for body in bodies]
    if len(bodies) == 1 and _ENDLESS.fullmatch("\n".join(map(ast.unparse, bodies[0]))):
        return Override.ENDLESS
    is_one_to_one = all(_is_one_to_one(body, cls) for body in bodies)
    return Override.ONE_TO_ONE if is_one_to_one else Override.OTHER


def resumed_override(cls: type, saved: Override, *, mid_epoch: bool) -> Override:
    """How to read a class whose `__iter__` may have been edited since it was classified."""
    now = classify_override(cls)
    if saved in (now, Override.OTHER):
        return saved
    quiet = classify_override(cls, without_logging=True)
    one_to_one = (Override.NONE, Override.ONE_TO_ONE)
    if quiet is saved or (quiet in one_to_one and saved in one_to_one):
        return quiet
    if saved is Override.ONE_TO_ONE and now is Override.OTHER:
        warn(
            f"{cls.__name__}.__iter__ has changed since this run began, and is still given only "
            "this rank's batches. If it now keeps state from batch to batch, start a new run."
        )
        return saved
    if mid_epoch:
        raise CheckpointError(
            f"{cls.__name__}.__iter__ has changed since the state was saved, so the rest of that "
            "epoch can't be found. Change it back until the epoch ends, or start a new run."
        )
    return now


class _DropLogging(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        match node.value:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _LOGGING_CALLS:
                return node if _has_jump(node) else None
        return node


def overrides_internals(cls: type) -> bool:
    """Whether the class replaces a private part of DataLoader that `SubclassReader` bypasses."""
    return any(name in vars(c) for c in _classes_below_dataloader(cls) for name in _INTERNALS)


def _classes_below_dataloader(cls: type) -> tuple[type, ...]:
    return cls.__mro__[: cls.__mro__.index(DataLoader)]


def _body(method: FunctionType) -> list[ast.stmt]:
    """The statements after the docstring. Empty if the method has no source, or is decorated."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
    except (OSError, TypeError, SyntaxError):
        return []
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        return []
    return function.body[1:] if ast.get_docstring(function) else function.body


def _is_one_to_one(body: list[ast.stmt], cls: type) -> bool:
    setup = [statement for statement in body if _is_bookkeeping(statement)]
    core = [statement for statement in body if statement not in setup]
    match core:
        case [ast.Return(ast.expr() as batches)] | [ast.Expr(ast.YieldFrom(batches))]:
            return _maps_parent_iter(batches, setup, cls)
        case [ast.For(iter=batches, target=target, body=work, orelse=[])]:
            yields_once = _is_parent_iter(batches) and _count_yields(work) == 1
            return yields_once and _is_stateless([target, *work], setup, cls)
    return False


def _is_bookkeeping(statement: ast.stmt) -> bool:
    """Whether a statement only assigns or calls harmless functions, as in counting epochs."""
    match statement:
        case ast.If(test, body, orelse):
            return _calls_are_harmless(test) and all(map(_is_bookkeeping, body + orelse))
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.Expr(ast.Call()):
            return _calls_are_harmless(statement) and not _has_jump(statement)
    return False


def _calls_are_harmless(node: ast.AST) -> bool:
    """Any call but these might change the dataset permanently."""
    calls = (ast.unparse(part.func) for part in ast.walk(node) if isinstance(part, ast.Call))
    harmless = ("set_epoch", "hasattr", "getattr", "isinstance", "len", "print")
    return all(call.rpartition(".")[2] in harmless for call in calls)


def _is_parent_iter(node: ast.expr) -> bool:
    return _PARENT_ITER.fullmatch(ast.unparse(node)) is not None


def _maps_parent_iter(node: ast.expr, setup: list[ast.stmt], cls: type) -> bool:
    match node:
        case ast.GeneratorExp(work, [ast.comprehension(target, batches, [])]):
            return _is_parent_iter(batches) and _is_stateless([target, work], setup, cls)
        case ast.Call(ast.Name("map"), [work, batches]):
            return _is_parent_iter(batches) and _is_stateless([work], setup, cls)
    return _is_parent_iter(node)


def _count_yields(statements: list[ast.stmt]) -> int | None:
    """The number of yields, or None if it differs between paths or a path leaves early."""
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
                counts = {None if _has_jump(statement) else 0}
        count = counts.pop()
        if counts or count is None:
            return None
        total += count
    return total


def _is_stateless(work: list[ast.AST], setup: list[ast.stmt], cls: type) -> bool:
    """Whether the per-batch `work` visibly keeps no state from one batch to the next."""
    outer = {node.id for node in _walk(setup) if isinstance(node, ast.Name) and _is_stored(node)}
    local = {node.id for node in _walk(work) if isinstance(node, ast.Name) and _is_stored(node)}
    for node in _walk(work):
        match node:
            case ast.Name(name) if name in outer or name in ("next", "super", "setattr"):
                return False
            case ast.Attribute() | ast.Subscript() if (
                _is_stored(node) and _root_name(node) not in local
            ):
                return False
            case ast.Expr(ast.Call(function)) if _root_name(function) not in local:
                return False  # called for its side effect
            case ast.Attribute(ast.Name("self"), name) if _sets_attributes(cls, name):
                return False
    return True


def _sets_attributes(cls: type, name: str) -> bool:
    method = inspect.getattr_static(cls, name, None)
    return isinstance(method, FunctionType) and any(
        instruction.opname == "STORE_ATTR" for instruction in dis.get_instructions(method)
    )


def _root_name(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_stored(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (part for node in nodes for part in ast.walk(node))


def _has_jump(statement: ast.stmt) -> bool:
    return any(isinstance(node, _JUMPS) for node in ast.walk(statement))
