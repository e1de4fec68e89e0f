"""The `tokenizer` gate: the same ids, chat template and stop tokens after the round trip."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...bridge.formats.files import read_json
from ...bridge.hf import hub
from ...bridge.megatron import record
from ...training.data.corpus import default_text, load_tokenizer
from ..evidence import Findings, Location, judged, skipped
from ..subject import Subject

_AWKWARD = "  Two  spaces,\ta tab,\r\nnaïve café, 12345.678, 漢字, Привет, 🙂 and a last space "
_STOP = "eos_token_id"
_CHAT = [
    {"role": "user", "content": "Where is the ferry?"},
    {"role": "assistant", "content": "At the other shore."},
    {"role": "user", "content": "And now?"},
]


def check(subject: Subject) -> Findings:
    """Load the source's tokenizer and the one that the checkpoint carries, and use both."""
    origin, copy = subject.source.location.folder, subject.checkpoint.folder / record.ASSETS
    if not any((origin / name).exists() for name in hub.TOKENIZER_FILES):
        return skipped("tokenizer", "the model has no tokenizer")
    if not subject.checkpoint.record:
        return skipped("tokenizer", "the checkpoint carries no tokenizer; export it with --like")
    expected, found = _behaviour(origin), _behaviour(copy)
    cases = [
        subject.case(
            "tokenizer",
            f"the checkpoint's tokenizer differs from the source's in {aspect}",
            "Import the model again, or export with --like MODEL to use that model's tokenizer.",
            owner="config",
            location=Location(field=aspect),
        )
        for aspect, value in expected.items()
        if found.get(aspect) != value
    ]
    metrics = {"differences": len(cases), "tokens": len(expected["ids"])}
    return judged("tokenizer", cases, metrics, {"differences": 0})


def _behaviour(folder: Path) -> dict[str, Any]:
    if (tokenizer := load_tokenizer(folder)) is None:
        return {}
    text = default_text()[:20_000] + _AWKWARD + "".join(sorted(tokenizer.all_special_tokens))
    configs = [folder / name for name in (hub.CONFIG, "generation_config.json")]
    stops = [_stops(read_json(path)) for path in configs if path.exists()]
    chat = _rendered(
        lambda: tokenizer.apply_chat_template(_CHAT, tokenize=False, add_generation_prompt=True)
    )
    return {
        "ids": tokenizer(text, verbose=False)["input_ids"],
        "vocabulary": tokenizer.get_vocab(),
        "special_tokens": tokenizer.special_tokens_map,
        "chat_template": (tokenizer.chat_template, chat),
        "stop_tokens": (tokenizer.eos_token_id, stops),
    }


def _stops(config: dict[str, Any]) -> object:
    """A multimodal model stops where its text model does, unless it says otherwise."""
    own = config.get(_STOP)
    return (config.get("text_config") or config).get(_STOP) if own is None else own


def _rendered(render: Callable[[], str]) -> str:
    try:
        return render()
    except Exception as error:  # A model may have no template, or one that refuses this chat.
        return type(error).__name__
