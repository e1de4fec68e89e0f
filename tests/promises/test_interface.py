"""Whatever a program could use in a release, it can still use."""

import json

import pytest
from interface import breaks, call_breaks, parameters_of
from versions import HERE, RELEASE, ROOT

LISTINGS = {file.stem: json.loads(file.read_text()) for file in HERE.glob("releases/*.json")}


def test_every_name_command_setting_and_path_of_each_release_is_kept(today):
    listing = today.python(HERE / "interface.py", ROOT).json
    found = {name: breaks(released, listing) for name, released in LISTINGS.items()}
    assert found == {RELEASE: {}} | {name: {} for name in LISTINGS}


def test_removals_and_changes_are_noticed_and_additions_are_not(today):
    listing = today.python(HERE / "damaged_interface.py", ROOT).json
    assert {"megaferry.bridge.AutoBridge.novelty", "megaferry.training.plugins.novelty"} < {
        *listing
    }
    assert {*breaks(LISTINGS[RELEASE], listing)} == {
        "megaferry.training.plugins.redrawn",
        "megaferry.bridge.AutoBridge",
        "megaferry.bridge.AutoBridge.export_hf_weights",
        "megaferry.profiles.load_profile",
        "megaferry.profiles.GateError.exit_status",
        "megaferry.validation.Evidence",
        "keys of evidence",
        "setting verify.max_tokens",
        "entry point megaferry.flows.regression.nightly",
    }


@pytest.mark.slow
def test_the_listing_is_what_the_releases_own_code_gives(released, release):
    assert released.python(HERE / "interface.py", release).json == LISTINGS[RELEASE]


@pytest.mark.parametrize(
    ("function", "is_kept"),
    [
        (lambda a, b=1, *, c=2, **rest: 0, True),
        (lambda a, b=1, new=0, *, c=2, newer=0, **rest: 0, True),
        (lambda a=0, b=1, c=2, **others: 0, True),
        (lambda a, *, c=2, **rest: 0, False),
        (lambda renamed, b=1, *, c=2, **rest: 0, False),
        (lambda a, new=0, b=1, *, c=2, **rest: 0, False),
        (lambda a, *, b=1, c=2, **rest: 0, False),
        (lambda a, /, b=1, *, c=2, **rest: 0, False),
        (lambda a, b=5, *, c=2, **rest: 0, False),
        (lambda a, b=1, *, c, **rest: 0, False),
        (lambda a, b=1, *, c=2, new, **rest: 0, False),
        (lambda a, b=1, *, c=2: 0, False),
    ],
)
def test_parameters_may_change_only_so_that_old_calls_mean_the_same(function, is_kept):
    released = parameters_of(lambda a, b=1, *, c=2, **rest: 0)
    assert (not call_breaks(released, parameters_of(function))) == is_kept


@pytest.mark.parametrize(
    ("name", "edit", "is_kept"),
    [
        ("command train", lambda e: e["parameters"].append(["--new", "keyword", "False"]), True),
        ("command train", lambda e: e["parameters"].pop(), False),
        ("command runs", lambda e: e["parameters"].insert(0, ["new", "positional"]), False),
        ("setting train.recipe", lambda e: e["has"].append("dpo"), True),
        ("setting train.recipe", lambda e: e["has"].remove("dora"), False),
        ("profile smoke", lambda e: e["sets"].update({"train.novelty": 1}), True),
        ("profile smoke", lambda e: e["sets"].update({"train.lr": 1}), False),
        ("variable MEGAFERRY_HOME", lambda e: e.pop("has"), False),
    ],
)
def test_commands_settings_profiles_and_variables_may_only_grow(name, edit, is_kept):
    listing = json.loads(json.dumps(LISTINGS[RELEASE]))
    edit(listing[name])
    assert [*breaks(LISTINGS[RELEASE], listing)] == ([] if is_kept else [name])
