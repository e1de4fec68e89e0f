"""A training loop with only the statements that make its batches and set its rates."""

import ast
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

#: The built-in name by which a skeleton reports.
HOOK = "__megaferry__"
#: That of a context in which nothing is reported, and nothing is drawn for good.
ASIDE = "__megaferry_aside__"
_BODIES = ("body", "orelse", "finalbody")
#: Statements that are never taken out, and never looked into.
DECLARATIONS = (
    *(ast.Global, ast.Nonlocal, ast.Import, ast.ImportFrom),
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef),
)


@dataclass(frozen=True)
class Lines:
    """What runs of one file's part of the loop, by the lines on which statements begin.

    After a semicolon, the statements of line 7 are 7.1, 7.2 and so on.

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
    kept: Sequence[float] = ()
    calls: Sequence[float] = ()
    batch: float | None = None
    update: float | None = None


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


def parsed(text: bytes) -> ast.Module:
    """Parse a file, so that `number_of` knows its statements."""
    tree = ast.parse(text)
    for body in _all_bodies(tree):
        for line, statements in groupby(body, lambda statement: statement.lineno):
            for place, statement in enumerate(statements):
                vars(statement)["number"] = round(line + place / 10, 1) if place else line
    return tree


def number_of(statement: ast.stmt) -> float:
    """Return what stands for it in `Lines`."""
    return vars(statement)["number"]


def _all_bodies(tree: ast.Module) -> list[list[ast.stmt]]:
    holders = (node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.Module))
    return [body for holder in holders for body in bodies(holder)]


def skeleton(text: bytes, lines: Lines, *, whole: bool = False) -> str:
    """Return a file's code with the rest of the loop taken out, or if `whole`, run aside."""
    tree = parsed(text)
    for body, statement in [(each, s) for each in _all_bodies(tree) for s in each]:
        if statement.lineno in lines.within and any(bodies(statement)):
            _prune(statement, lines, whole=whole)
            if not isinstance(statement, ast.FunctionDef):
                body.insert(body.index(statement) + 1, _report("end"))
    return ast.unparse(tree)


def _report(event: str) -> ast.stmt:
    return ast.parse(f"{HOOK}({event!r}, globals(), locals())").body[0]


def _aside(statement: ast.stmt) -> ast.stmt:
    context: Any = ast.parse(f"with {ASIDE}(): pass").body[0]
    context.body = [statement]
    return context


def _prune(statement: ast.AST, lines: Lines, *, whole: bool) -> None:
    for body in bodies(statement):
        left = [kept for inner in body for kept in _remains(inner, lines, whole=whole)]
        body[:] = left or [ast.Pass()]


def _is_wanted(statement: ast.stmt, lines: Lines) -> bool:
    if isinstance(statement, DECLARATIONS):
        return False
    if (line := number_of(statement)) == lines.update:
        return True
    inner = [each for body in bodies(statement) for each in body]
    named = (lines.batch, *lines.calls, *lines.kept)
    return any(_is_wanted(each, lines) for each in inner) if inner else line in named


def _remains(statement: ast.stmt, lines: Lines, *, whole: bool) -> list[ast.stmt]:
    line, aside = number_of(statement), [_aside(statement)] * whole
    if not _is_wanted(statement, lines):
        return [statement] if isinstance(statement, DECLARATIONS) else aside
    if line == lines.update:
        return [_report("update"), *aside]
    if any(bodies(statement)):
        _prune(statement, lines, whole=whole)
    elif line == lines.batch:
        return [_report("batch"), *aside]
    elif not whole and line in lines.calls:
        return [ast.Expr(cast("Any", statement).value)]
    elif not whole and isinstance(statement, ast.Return):
        return [ast.Return()]
    return [statement]
