"""The code behind a job's plugins: their files, and all of the user's that those import."""

import sys
import sysconfig
import tempfile
from functools import partial
from pathlib import Path

from ....common.fingerprints import digest, key
from ....profiles.settings import Profile
from ...launch.isolated import isolated

_imported: dict[tuple[str, ...], list[Path]] = {}


def code_digest(profile: Profile, *, anew: bool = False) -> str:
    """Digest it, wherever it lies. Finding it takes a process, which `anew` starts again.

    Raises:
        Fault: The plugins do not import, or lack the classes that the profile names.
    """
    plugins = profile.train.plugin
    if anew or plugins not in _imported:
        with tempfile.TemporaryDirectory(prefix="megaferry-") as folder:
            call = partial(_import_plugins, profile.model_dump_json())
            _imported[plugins] = isolated(call, Path(folder)).result()
    return key(sorted(digest([file]) for file in _imported[plugins] if file.is_file()))[:16]


def _import_plugins(stated: str) -> list[Path]:
    from ...plugins.registry import classes_of

    profile, before = Profile.model_validate_json(stated), {*sys.modules}
    classes_of(profile)
    named = {name.partition(".")[0] for name in profile.train.plugin}
    libraries = [Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")]
    found: set[Path] = set()
    for name in sys.modules.keys() - before:
        file, top = getattr(sys.modules[name], "__dict__", {}).get("__file__"), name.split(".")[0]
        if isinstance(file, str) and top != "megaferry":
            is_library = any(map(Path(file).is_relative_to, libraries))
            if top in named or not is_library:
                found.add(Path(file))
    return [*found]
