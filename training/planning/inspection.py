"""What `train` would learn, from a model's config and tokenizer alone."""

from pathlib import Path
from typing import Any

from ...bridge.convert.exporting import find_target
from ...bridge.formats.files import parse_json
from ...bridge.hf import hub
from ...bridge.megatron.checkpoint import open_checkpoint
from ...common.errors import InputError, listed
from ...common.text import counted
from ...profiles.settings import Profile
from ..data import preview
from ..data.cache import using_cache
from ..data.sources import Prepared, data_problems, prepare_data
from ..data.vocabulary import Vocabulary, transformers_config
from .checks import with_seq_len

# A book is cut here, which is more than any model's sequence and than anybody reads.
_MOST_SHOWN_TOKENS = 1 << 18


def prepared(model: str, profile: Profile) -> tuple[Profile, Vocabulary, Prepared]:
    """Prepare the data as training does. The settings get the model's defaults."""
    if profile.train.plugin:
        raise InputError("a plugin's dataset has no tokens", "Leave train.plugin out.")
    if problems := [*data_problems(profile)]:
        raise InputError(listed("bad data settings", problems), "Change them with --set.")
    assets = _assets(model, profile)
    config = transformers_config(parse_json(assets[hub.CONFIG], Path(hub.CONFIG))).get_text_config()
    profile = with_seq_len(profile, getattr(config, "max_position_embeddings", None))
    words = Vocabulary(assets, config.vocab_size, profile)
    return profile, words, prepare_data(profile, words)


@using_cache()
def inspect_data(model: str, profile: Profile, show: int) -> dict[str, Any]:
    """Return what `megaferry data --json` prints."""
    profile, words, data = prepared(model, profile)
    samples = preview.first_samples(data, words.tokenizer, show, _MOST_SHOWN_TOKENS)
    held_out, warnings = preview.duplicates(data), [*data.warnings]
    if pair := held_out["first_duplicate"]:
        verb = "is" if held_out["duplicates"] == 1 else "are"
        warnings.append(
            f"{counted(held_out['duplicates'], 'validation sample')} of {held_out['samples']:,} "
            f"{verb} trained on too: {pair[1]} is the same as {pair[0]}"
        )
    stops = data.stop_tokens()
    return {
        "samples": [
            {
                "source": sample.source,
                "text": "".join(text for text, _ in sample.parts),
                "learned": [text for text, is_learned in sample.parts if is_learned],
                **sample.model_dump(exclude={"source"}),
            }
            for sample in samples
        ],
        **preview.figures(data, profile.train.seq_len),
        "validation": held_out,
        "sources": [counts.model_dump() for counts in data.counts],
        "stop_tokens": words.tokenizer.convert_ids_to_tokens(stops) if stops else [],
        "warnings": warnings,
    }


def _assets(model: str, profile: Profile) -> dict[str, bytes]:
    path = Path(model).expanduser()
    if hub.is_checkpoint(path):
        return dict(find_target(open_checkpoint(path), None, profile.convert).assets)
    hub.download(location := hub.locate(model), weights=False)
    return hub.read_assets(location.folder)
