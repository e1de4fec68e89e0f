"""A training loop with only the statements that make its batches and set its rates."""

import ast
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

#: The built-in name by which a skeleton reports.
HOOK = "__megaferry__"
_BODIES = ("body", "orelse", "finalbody")
#: Statements that are never taken out, and never looked into.
DECLARATIONS = (
    *(ast.Global, ast.Nonlocal, ast.Import, ast.ImportFrom),
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef),
)


@dataclass(frozen=True)
class Lines:
    """What runs of one file's part of the loop, by the lines on which statements begin.

    Attributes:
        digest: Of the file, without which the numbers would mean nothing.
        within: The loop, or the functions that it calls, in which all other statements go.
        kept: Those that run as they are.
        calls: Those that call such a function, and drop its result.
        batch: The one that would run the model. It hands over the batch.
        update: The one that would change the weights, unless that is kept.
    """

    digest: str
    within: Sequence[int]
    kept: Sequence[int] = ()
    calls: Sequence[int] = ()
    batch: int | None = None
    update: int | None = None


def digest_of(text: bytes) -> str:
    """Digest a file, whatever the ends of its lines."""
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:8]


def bodies(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    """Yield the lists of statements that lie directly within one."""
    for holder in (
        statement,
        *getattr(statement, "handlers", ()),
        *getattr(statement, "cases", ()),
    ):
        yield from filter(None, (getattr(holder, name, None) for name in _BODIES))


def skeleton(text: bytes, lines: Lines) -> str:
    """Return a file's code with the rest of the loop taken out."""
    tree = ast.parse(text)
    places = [
        (body, s)
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt | ast.Module)
        for body in bodies(node)
        for s in body
    ]
    for body, statement in places:
        if statement.lineno in lines.within and any(bodies(statement)):
            _prune(statement, lines)
            if not isinstance(statement, ast.FunctionDef):
                body.insert(body.index(statement) + 1, _report("end"))
    return ast.unparse(tree)


def _report(event: str) -> ast.stmt:
    return ast.parse(f"{HOOK}({event!r}, globals(), locals())").body[0]


def _prune(statement: ast.AST, lines: Lines) -> bool:
    """Take out what is not wanted within a statement, and tell whether anything is left."""
    is_wanted = False
    for body in bodies(statement):
        left = [*filter(None, (_remains(inner, lines) for inner in body))]
        is_wanted |= any(not isinstance(inner, DECLARATIONS) for inner in left)
        body[:] = left or [ast.Pass()]
    return is_wanted


def _remains(statement: ast.stmt, lines: Lines) -> ast.stmt | None:
    line = statement.lineno
    if isinstance(statement, DECLARATIONS):
        return statement
    if line == lines.update:
        return _report("update")
    if any(bodies(statement)):
        return statement if _prune(statement, lines) else None
    if line == lines.batch:
        return _report("batch")
    if line in lines.calls:
        return ast.Expr(cast("Any", statement).value)
    if line in lines.kept:
        return ast.Return() if isinstance(statement, ast.Return) else statement
    return None
