"""Ask the models before and after training the same."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import MegaferryError
from ...profiles.settings import Profile
from ...training.data.corpus import load_tokenizer
from ...training.data.preview import Prompt, held_out_prompts
from ...training.data.sources import Prepared
from ..evidence import Answer, Findings, Score
from .harness import scores_of
from .models import as_model, load


class _Results(NamedTuple):
    answers: Sequence[str | None]
    scores: dict[tuple[str, str], float]


def compare(before: Path | None, after: Path, data: Prepared | None, profile: Profile) -> Findings:
    """Return answers and scores. What keeps them from being had is a warning, and fails nothing.

    Args:
        before: The model or the checkpoint that training began with, unless that was random.
        after: The export.
        data: The run's.
        profile: Its settings.
    """
    if not (tokenizer := load_tokenizer(after)):
        return Findings()
    prompts = [*islice(held_out_prompts(data), profile.eval.answers)] if data else []
    try:
        new = _ask(after, tokenizer, prompts, profile)
        old = (
            _ask(before, tokenizer, prompts, profile)
            if before
            else _Results([None] * len(prompts), {})
        )
    except Exception as error:  # The model is trained and exported, whatever fails here.
        cause = error.cause if isinstance(error, MegaferryError) else f"{error!r:.200}"
        said = f"the models before and after were not compared: {cause}; eval.* sets what is asked"
        return Findings(warnings=[said])
    most = profile.eval.answer_tokens
    answers = [
        Answer(
            source=prompt.source,
            prompt=tokenizer.decode(prompt.given),
            expected=tokenizer.decode(prompt.expected[:most]),
            before=first,
            after=second or "",
        )
        for prompt, first, second in zip(prompts, old.answers, new.answers, strict=True)
    ]
    scores = [
        Score(task=task, metric=metric, before=old.scores.get((task, metric)), after=value)
        for (task, metric), value in new.scores.items()
    ]
    return Findings(answers=answers, scores=scores)


def _ask(source: Path, tokenizer: Any, prompts: Sequence[Prompt], profile: Profile) -> _Results:
    if not (prompts or profile.eval.tasks):
        return _Results([], {})
    with as_model(source, profile) as folder:
        model = load(folder, profile).model
        answers = [_answer(model, tokenizer, prompt.given, profile) for prompt in prompts]
        return _Results(answers, scores_of(model, load_tokenizer(folder), profile.eval))


def _answer(model: Any, tokenizer: Any, prompt: list[int], profile: Profile) -> str | None:
    import torch

    config = model.config.get_text_config()
    room = (getattr(config, "max_position_embeddings", None) or 1 << 30) - len(prompt)
    if max(prompt) >= config.vocab_size or room < 1:  # It has a token that training added.
        return None
    ids = torch.tensor([prompt], device=model.device)
    made = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(room, profile.eval.answer_tokens),
        do_sample=False,
        repetition_penalty=1.0,
    )
    return tokenizer.decode(made[0, len(prompt) :])
