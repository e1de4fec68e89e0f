"""Import files that are not installed, and leave no bytecode beside them."""

import importlib
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType


def import_source(repository: Path, file: str) -> ModuleType:
    """Import a file of a repository, so that it finds its neighbours as it does at home."""
    sys.dont_write_bytecode = True
    repository = repository.resolve()
    path = repository / file
    # Its top package may lie deeper than the repository's root, as under src/.
    root = next(up for up in path.parents if up == repository or not (up / "__init__.py").exists())
    for folder in (root, repository):
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    base = repository if root == path.parent else root
    name = ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__")
    top = sys.modules.get(name.partition(".")[0])
    places = [getattr(top, "__file__", None), *getattr(top, "__path__", ())]
    if top and not any(place and Path(place).is_relative_to(repository) for place in places):
        return import_file(path)  # A library has its name already.
    return importlib.import_module(name)


def import_file(path: Path) -> ModuleType:
    """Import one file, once, under a name that nothing else has."""
    sys.dont_write_bytecode = True
    name = f"{path.stem.replace('.', '_')}_{zlib.crc32(bytes(path.resolve())):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
