"""The model card of an export. It names no path and no time, so that it can be published."""

from pathlib import Path

import yaml

from ...common import owned
from ...common.secrets import redacted_data
from ...profiles.section import Affects
from ...profiles.settings import Profile, changed, declared
from ..evidence import Findings
from .rendering import render

CARD = "README.md"
_ALWAYS = ("recipe", "steps", "global_batch", "seq_len", "lr", "precision")


def write_card(
    folder: Path, findings: Findings, profile: Profile, base: str, *, on_hub: bool
) -> None:
    """Add it to the files of an export, unless the user has one there."""
    if (folder / CARD).exists() and CARD not in owned.own_files(folder):
        return
    name, _, revision = base.partition("@") if on_hub else (Path(base).name, "", "")
    header = {"library_name": "transformers", "tags": ["megaferry"]}
    if on_hub and profile.train.init == "pretrained":
        header |= {"base_model": name, "base_model_relation": "finetune"}
    settings = {f"train.{key}": profile.flat()[f"train.{key}"] for key in _ALWAYS}
    settings |= {
        k: v for k, v in changed(profile).items() if Affects.TRAINING in declared(k).affects
    }
    data = [str(p) if str(p).startswith("hf:") else p.name for p in profile.data.path]
    page = render(
        CARD,
        evidence=findings,
        name=name,
        revision=revision,
        is_new=profile.train.init == "random",
        data=data,
        settings=redacted_data(settings),
    )
    text = f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n{page}"
    owned.replace_files(folder, {CARD: text.encode(errors="backslashreplace")}, (), owned.nothing)
