"""Profiles and overrides."""

from pathlib import Path

import pytest

import megaferry.profiles
from megaferry.profiles import InputError, Profile, load_profile


def test_later_profiles_win_and_overrides_win_over_them(tmp_path):
    (first := tmp_path / "first.yaml").write_text("train: {steps: 3, seed: 5, lr: 1e-3}")
    (second := tmp_path / "second.yaml").write_text("train:\n  steps: 4\n  seed: 6\nverify:\n")
    train = load_profile([first, second], ["train.seed=7"]).train
    assert (train.steps, train.seed, train.lr) == (4, 7, 1e-3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_profile_from_windows_reads_the_same(encoding, tmp_path):
    (path := tmp_path / "p.yaml").write_text("train:\n  steps: 4\n", encoding, newline="\r\n")
    assert load_profile([path]).train.steps == 4


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.step=3", r"did you mean train\.steps"),
        ("tp=2", r"did you mean parallel\.tp"),
        ("train.steps=0", r"train\.steps=0"),
        ("train.steps=many", r"train\.steps='many'"),
        ("train.steps=true", r"train\.steps=True"),
        ("train.lr=.nan", r"train\.lr"),
        ("convert.shard_size=big", r"convert\.shard_size"),
        ("train.steps", "KEY=VALUE"),
    ],
)
def test_bad_setting_is_named(override, named):
    with pytest.raises(InputError, match=named):
        load_profile((), [override])


@pytest.mark.parametrize(
    ("content", "named"),
    [("train: [", "not valid YAML"), ("- 1", "no settings"), ("train: {}\ntrain: {}", "twice")],
)
def test_bad_profile_is_named(content, named, tmp_path):
    (path := tmp_path / "p.yaml").write_text(content)
    with pytest.raises(InputError, match=named):
        load_profile([path])


def test_unknown_profile_lists_the_shipped_ones():
    with pytest.raises(InputError, match="smoke"):
        load_profile(["smok"])


def test_every_shipped_profile_loads():
    names = [p.stem for p in Path(megaferry.profiles.__file__).with_name("shipped").glob("*.yaml")]
    assert "smoke" in names
    assert all(isinstance(load_profile([name]), Profile) for name in names)


def test_flags_rebuild_the_settings():
    profile = load_profile((), ["train.lr=1e-7", "convert.ignore_fields=[a,b]", "parallel.pp=2"])
    assert load_profile((), profile.flags()[1::2]) == profile != Profile()


def test_only_extra_passes_unknown_keys_on(tmp_path):
    (path := tmp_path / "p.yaml").write_text(
        "model: {extra: {sizes: {width: 3}}}\ndata: {dataset_param: {dataset_path: a, extra:}}"
    )
    profile = load_profile([path], ["data.dataset_param.extra.window=8"])
    assert profile.model.extra == {"sizes": {"width": 3}}
    assert profile.data.dataset_param.extra == {"window": 8}
    assert profile.data.dataset_param.dataset_path == (Path("a"),)
    assert load_profile((), profile.flags()[1::2]) == profile
    with pytest.raises(InputError, match=r"go under data\.dataset_param\.extra"):
        load_profile((), ["data.dataset_param.window=8"])
    with pytest.raises(InputError, match="is a group of settings"):
        load_profile((), ["model.extra=8"])


def test_yaml_keeps_the_meanings_that_users_files_have():
    extra = load_profile((), ["model.extra.words=[off, y, 2e-5, 1_000]"]).model.extra
    assert extra == {"words": [False, "y", 2e-5, 1000]}
