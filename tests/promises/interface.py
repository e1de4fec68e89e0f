"""List all that a program can use of megaferry, and compare two such listings.

At a release, `python tests/promises/interface.py . > tests/promises/releases/COMMIT.json`.

An entry may have `parameters`, which must take every call that they took; `has`, a list that may
grow; `sets`, the settings that a profile changes; and `is`, which must stay as it is.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import re
import sys
import textwrap
import tomllib
import typing
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import typer
import yaml
from pydantic import BaseModel

#: What job scripts start with `python -m`. Checkpoints name `layer_spec`, which is in an `__all__`.
PROGRAMS = ("megaferry.cli", "megaferry.training.node", "megaferry.training.rank")
_VARIABLE = re.compile(
    r"\b(?:(?:MEGAFERRY|HF|MLFLOW|PREFECT|GLOO|NCCL|MASTER|LOCAL|WORLD)_[A-Z_]+|RANK)\b"
)
_KINDS = {
    inspect.Parameter.POSITIONAL_ONLY: "positional",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "either",
    inspect.Parameter.KEYWORD_ONLY: "keyword",
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
}


def describe(root):
    """List the interface of the megaferry that can be imported, whose checkout is `root`."""
    project = tomllib.loads((root / "pyproject.toml").read_text())
    sources = {}
    for package, folder in project["tool"]["setuptools"]["package-dir"].items():
        for file in sorted((root / folder).rglob("*.py")):
            name = ".".join([package, *file.relative_to(root / folder).with_suffix("").parts])
            sources[name.removesuffix(".__init__")] = file.read_text()
    return {
        **dict(_names(sources)),
        **dict(_commands()),
        **dict(_settings(root)),
        **dict(_deployments(root)),
        **dict(_programs(sources)),
        **dict(_variables(root, sources)),
        **dict(_keys("evidence", importlib.import_module("megaferry.validation").Evidence)),
        **{f"script {name}": {"is": to} for name, to in project["project"]["scripts"].items()},
    }


def breaks(released, today):
    """Say, by entry, what worked with the released interface and would not with today's."""
    found = {}
    for name, then in released.items():
        if (now := today.get(name)) is None:
            found[name] = ["is gone"]
            continue
        problems = [f"lost {it}" for it in then.get("has", ()) if it not in now.get("has", ())]
        if "is" in then and then["is"] != now.get("is"):
            problems.append(f"was {then['is']}, and is {now.get('is')}")
        if "parameters" in then and "parameters" not in now:
            problems.append("cannot be called")
        elif "parameters" in then:
            problems += call_breaks(then["parameters"], now["parameters"])
        if "sets" in then:
            known = {k: v for k, v in now["sets"].items() if f"setting {k}" in released}
            if known != then["sets"]:
                problems.append(f"set {then['sets']}, and sets {known}")
        if problems:
            found[name] = problems
    return found


def call_breaks(then, now):
    """Compare two lists of parameters, each `[name, kind]` or `[name, kind, default]`."""
    problems, matched = [], []
    for place, (name, kind, *default) in enumerate(then):
        if kind in ("*", "**"):
            found = [p for p in now if p[1] == kind]
        elif kind == "keyword":
            found = [p for p in now if p[0] == name and p[1] in ("keyword", "either")]
        elif kind == "either":
            found = [p for p in now[place : place + 1] if p[:2] == [name, kind]]
        else:
            found = [p for p in now[place : place + 1] if p[1] in ("positional", "either")]
        matched += found
        if not found:
            problems.append(f"{name} is gone, has moved or is passed differently")
        elif default and default != found[0][2:]:
            problems.append(f"{name} had the default {default[0]}")
    variadic = any(kind == "*" for _, kind, *_ in then)
    for name, kind, *default in (p for p in now if p not in matched and p[1] not in ("*", "**")):
        if not default or (variadic and kind != "keyword"):
            problems.append(f"{name} is new, and old calls do not give it")
    return problems


def parameters_of(function):
    """List a callable's parameters. A method's `self` is left out."""
    return [
        [p.name, _KINDS[p.kind], *([] if p.default is p.empty else [_shown(p.default)])]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def _shown(value):
    # An address differs from run to run, and a class's module is not public.
    return re.sub(r" at 0x\w+|megaferry(\.\w+)*\.", "", repr(value))


def _names(sources):
    for module in (name for name, text in sources.items() if re.search(r"(?m)^__all__", text)):
        imported = importlib.import_module(module)
        for name in imported.__all__:
            value, path = getattr(imported, name), f"{module}.{name}"
            if inspect.isclass(value):
                yield from _class(path, value)
            else:
                function = getattr(value, "fn", value)  # A flow's.
                yield path, {"parameters": parameters_of(function)} if callable(value) else {}


def _class(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("megaferry.")]
    members = {name for base in ours for name in (*vars(base), *_assigned(base))}
    members = (members | {*_fields(cls)}) - {"model_config", "model_post_init"}
    public = sorted(name for name in members if not name.startswith("_"))
    # What `except` and `isinstance` rely on, and the methods that come from a dependency.
    bases = [b.__name__ for b in cls.__mro__[1:-1] if b not in ours or issubclass(b, Exception)]
    parameters = _field_parameters(cls) if issubclass(cls, BaseModel) else parameters_of(cls)
    yield path, {"parameters": parameters, "has": [*public, *(f"base {base}" for base in bases)]}
    for name in public:
        member = None if name in _fields(cls) else getattr(cls, name, None)
        if inspect.isroutine(member) and callable(member):
            yield f"{path}.{name}", {"parameters": parameters_of(member)}
        elif isinstance(member, int | str):
            yield f"{path}.{name}", {"is": member}


def _field_parameters(model):
    """Pydantic gives a model its signature only when it is first used."""
    return [
        [name, "keyword", *([] if field.is_required() else [_default_of(field)])]
        for name, field in model.model_fields.items()
        if name != "format"  # A stored format's version may rise.
    ]


def _default_of(field):
    default = field.get_default(call_default_factory=True)
    return "its defaults" if isinstance(default, BaseModel) else _shown(default)


def _assigned(cls):
    """Yield the attributes that a class's methods give an instance."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def _fields(cls):
    if issubclass(cls, BaseModel):
        return [*cls.model_fields]
    return (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )


def _commands():
    from megaferry.cli import main

    with patch.object(typer.Typer, "__call__", autospec=True) as called:
        main()
    for name, command in typer.main.get_command(called.call_args.args[0]).commands.items():
        arguments, options = [], []
        for given in command.params:
            default = [] if given.required else [_shown(given.default)]
            if given.param_type_name == "argument":
                arguments.append([given.name, "*" if given.nargs == -1 else "positional", *default])
            else:
                value = "" if given.is_flag else " VALUE..." if given.multiple else " VALUE"
                flags = (*given.opts, *given.secondary_opts)
                options += [[flag + value, "keyword", *default] for flag in flags]
        yield f"command {name}", {"parameters": arguments + options}


def _settings(root):
    from megaferry.profiles import InputError, Profile, load_profile

    defaults = Profile().flat()
    for key, default in defaults.items():
        kind = Profile
        for name in key.split("."):
            kind = kind.model_fields[name].annotation
        choices = [choice for choice in _within(kind) if isinstance(choice, str)]
        yield f"setting {key}", {"is": default, "has": choices}
    for group in ("megatron", "model.extra", "data.dataset_param.extra"):
        with suppress(InputError):
            load_profile([], [f"{group}.anything=1"])
            yield f"settings {group}.*", {}
    for file in sorted((root / "profiles").rglob("*.yaml")):
        with suppress(InputError):  # Not each of these files is a profile.
            settings = load_profile([file.stem]).flat()
            changed = {k: v for k, v in settings.items() if k not in defaults or v != defaults[k]}
            yield f"profile {file.stem}", {"sets": changed}


def _within(annotation):
    """Yield an annotation and all that it is made of."""
    yield annotation
    is_alias = isinstance(annotation, typing.TypeAliasType)
    for part in [annotation.__value__] if is_alias else typing.get_args(annotation):
        yield from _within(part)


def _keys(path, record):
    yield f"keys of {path}", {"has": [*record.model_fields]}
    for name, field in record.model_fields.items():
        for inner in _within(field.annotation):
            if inspect.isclass(inner) and issubclass(inner, BaseModel):
                yield from _keys(f"{path}.{name}", inner)


def _deployments(root):
    for deployment in yaml.safe_load((root / "prefect.yaml").read_text())["deployments"]:
        module, _, name = deployment["entrypoint"].rpartition(".")
        flow = getattr(importlib.import_module(module), name)
        entry = {"parameters": parameters_of(flow.fn), "has": [f"{flow.name}/{deployment['name']}"]}
        yield f"entry point {deployment['entrypoint']}", entry


def _programs(sources):
    for module in PROGRAMS:
        if f"{module}.__main__" in sources or '__name__ == "__main__"' in sources.get(module, ""):
            yield f"python -m {module}", {}


def _variables(root, sources):
    pages = [root / "README.md", *(root / "docs").rglob("*.md")]
    documented = {name for page in pages for name in _VARIABLE.findall(page.read_text())}
    for name in sorted(documented):
        # The others are read by a dependency.
        is_ours = name.startswith("MEGAFERRY") and any(f'"{name}"' in t for t in sources.values())
        yield f"variable {name}", {"has": ["a reader"] if is_ours else []}


def dumps(listing):
    """Write an entry on each line, without its empty parts."""
    entries = (
        (name, {part: value for part, value in entry.items() if part != "has" or value})
        for name, entry in listing.items()
    )
    return "{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries) + "\n}\n"


if __name__ == "__main__":
    sys.stdout.write(dumps(describe(Path(sys.argv[1]))))
