"""Read Python files without running them."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..validation.port_record import Line

_OPTIMIZERS = ("Adam", "AdamW", "SGD", "Adafactor", "Adagrad", "RMSprop", "Lion", "Muon")
_NOT_A_PROJECTS_OWN = ("site-packages", "node_modules", "__pycache__")


def line_of(file: Path, number: int) -> Line:
    """Quote a line, counted from 1. One that the file lacks is empty."""
    found = file.read_bytes().splitlines()[number - 1 : number]
    return Line(
        file=str(file), number=number, text=b"".join(found).decode(errors="replace").strip()
    )


def _parsed(file: Path) -> ast.Module | None:
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


def bindings(file: Path) -> dict[str, list[ast.AST]] | None:
    """Return what binds each of a module's names, or `None` if it does not parse."""
    found: dict[str, list[ast.AST]] = {}

    def visit(node: ast.AST) -> None:
        match node:
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.Name(name, ast.Store()):
                found.setdefault(name, []).append(node)
            case ast.alias(name, alias):
                found.setdefault(alias or name, []).append(node)
            case _:
                for child in ast.iter_child_nodes(node):
                    visit(child)

    if not (module := _parsed(file)):
        return None
    visit(module)
    return found


def definition(file: Path, name: str) -> Line | None:
    """Quote a class or a function, if a plain definition is all that binds its name."""
    match (bindings(file) or {}).get(name):
        case [ast.ClassDef(decorator_list=[]) | ast.FunctionDef(decorator_list=[]) as node]:
            return line_of(file, node.lineno)
        case _:
            return None


@dataclass(frozen=True)
class Script:
    """What a training script shows. It is read and never run, since importing it may train.

    Attributes:
        optimizer: The class of its optimizer, and where it is built.
        learning_rate: That optimizer's, if it is written there as a number.
        backward: Where it calls `backward`.
        collate: What it gives a `DataLoader` as `collate_fn`, and where.
        imports: The top-level modules that it imports.
        is_guarded: Whether it has `if __name__ == "__main__"`.
    """

    optimizer: tuple[str, Line] | None = None
    learning_rate: float | None = None
    backward: Line | None = None
    collate: tuple[str, Line] | None = None
    imports: tuple[str, ...] = ()
    is_guarded: bool = False


def read_script(file: Path) -> Script:
    """Read a training script. One in another language shows nothing."""
    nodes = [*ast.walk(module)] if (module := _parsed(file)) else []
    optimizer = rate = backward = collate = None
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name, given = _last_name(call.func), {k.arg: k.value for k in call.keywords}
        if name in _OPTIMIZERS and not optimizer:
            optimizer = name, line_of(file, call.func.end_lineno or call.lineno)
            if isinstance(lr := given.get("lr"), ast.Constant) and isinstance(lr.value, float):
                rate = lr.value
        if name == "backward" and not backward:
            backward = line_of(file, call.func.end_lineno or call.lineno)
        for keyword in call.keywords:
            if keyword.arg == "collate_fn" and not collate:
                collate = ast.unparse(keyword.value), line_of(file, keyword.lineno)
    tests = (ast.unparse(node.test) for node in nodes if isinstance(node, ast.If))
    guarded = "__name__ == '__main__'" in tests
    return Script(optimizer, rate, backward, collate, imports_of(file), guarded)


def imports_of(file: Path) -> tuple[str, ...]:
    """List the top-level modules that a file imports."""
    found: list[str] = []
    for node in ast.walk(module) if (module := _parsed(file)) else ():
        if isinstance(node, ast.Import):
            found += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            found.append(node.module)
    return tuple(sorted({name.partition(".")[0] for name in found}))


def origin_of(file: Path, expression: str) -> tuple[str, str] | None:
    """Return the module and the name that an imported `name` or `module.name` stands for."""
    head, _, rest = expression.partition(".")
    for node in ast.walk(module) if (module := _parsed(file)) else ():
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (alias.asname or alias.name.partition(".")[0]) == head:
                base = node.module if isinstance(node, ast.ImportFrom) else None
                own = alias.name if base or alias.asname else head
                within, _, name = ".".join(filter(None, (base, own, rest))).rpartition(".")
                return within, name
    return None


@dataclass(frozen=True)
class Registered:
    """A plugin in a file: its kind, its id, and the arguments of its `forward`."""

    kind: str
    name: str
    arguments: tuple[str, ...]
    line: Line


def plugins_in(folder: Path) -> Iterator[Registered]:
    """Find the classes that register themselves with a literal id."""
    for within, folders, files in folder.walk():
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in _NOT_A_PROJECTS_OWN)
        for file in (within / name for name in sorted(files) if name.endswith(".py")):
            for node in module.body if file.is_file() and (module := _parsed(file)) else ():
                if isinstance(node, ast.ClassDef):
                    yield from _registrations(file, node)


def _registrations(file: Path, node: ast.ClassDef) -> Iterator[Registered]:
    for call in node.decorator_list:
        match call:
            case ast.Call(function, [ast.Constant(str(name))]):
                if (kind := _last_name(function).removeprefix("register_")) in ("model", "dataset"):
                    yield Registered(kind, name, _arguments(node), line_of(file, call.lineno))
            case _:
                pass


def _arguments(node: ast.ClassDef) -> tuple[str, ...]:
    methods = (m for m in node.body if isinstance(m, ast.FunctionDef) and m.name == "forward")
    return tuple(argument.arg for method in methods for argument in method.args.args[1:])


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")
