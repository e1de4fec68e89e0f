"""What each setting means for reuse and for resuming."""

import pytest

from megaferry.profiles import Profile, load_profile
from megaferry.profiles.section import Needs
from megaferry.profiles.settings import declarations, idle_settings
from megaferry.profiles.stored import defining_settings, fingerprint


@pytest.mark.parametrize(
    ("override", "redone", "resumes"),
    [
        ("convert.workers=3", "", True),
        ("cluster.requeues=3", "", True),
        ("convert.text_only=true", "import verify", True),
        ("convert.dtype=bf16", "export", True),
        ("verify.max_tokens=99", "verify export", True),
        ("train.layers=local", "verify train export", True),
        ("parallel.dp=4", "train", True),
        ("train.steps=9", "train", True),
        ("data.path=moved.jsonl", "train", True),
        ("data.packing=false", "train", False),
        ("train.lr=0.5", "train", False),
        ("lora.rank=2", "train", False),
        ("megatron.hidden_dropout=0.5", "train", False),
        ("model.extra.width=2", "train", False),
    ],
)
def test_a_setting_repeats_the_stages_that_it_affects_and_no_others(override, redone, resumes):
    before, after = Profile(), load_profile((), [override])
    stages = ("import", "verify", "train", "export")
    differ = [s for s in stages if fingerprint(s, before, "") != fingerprint(s, after, "")]
    assert differ == redone.split()
    assert (defining_settings(before) == defining_settings(after)) == resumes


def test_every_setting_says_what_it_means():
    assert [key for key, found in declarations().items() if not found.field.description] == []


def test_a_setting_without_an_effect_is_named_with_the_first_thing_that_it_lacks():
    profile = load_profile((), ["model.extra.width=2", "train.lr=0.5", "lora.rank=8"])
    assert [*idle_settings(profile, [*Needs])] == [
        "model.extra.width has no effect without train.backend=fsdp2"
    ]
    assert [*idle_settings(profile, [Needs.SLURM])] == []
