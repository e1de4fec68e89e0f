"""Epochs, schedules, keeping the best step and stopping early."""

import pytest
from workbench import Case, apart, chat, profile_of, write_lines

from megaferry.profiles import InputError, load_profile
from megaferry.training.backends import checkpoints
from megaferry.training.backends.checkpoints import Progress
from megaferry.training.planning.schedule import learning_rate
from megaferry.training.run import prepare
from megaferry.validation.gates.training import check_training


def test_the_later_of_steps_and_epochs_wins_and_one_profile_cannot_have_both(tmp_path):
    assert load_profile(["lora"], ["train.epochs=2"]).train.epochs == 2
    later = load_profile(["dpo"], ["train.steps=7"]).train
    assert (later.steps, later.epochs) == (7, None)
    (path := tmp_path / "p.yaml").write_text("train: {steps: 5, epochs: 1}")
    with pytest.raises(InputError, match=r"has both train\.steps and train\.epochs"):
        load_profile([path])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("train.learning_rate", "train.lr"),
        ("num_train_epochs", "train.epochs"),
        ("lora.r", "lora.rank"),
    ],
)
def test_another_trainers_name_is_answered_with_ours(theirs, ours):
    with pytest.raises(InputError, match=f"did you mean {ours}\\?"):
        load_profile([], [f"{theirs}=1"])


def test_every_answer_is_a_setting():
    from megaferry.profiles.foreign import OURS

    assert {ours.partition(",")[0] for ours in OURS.values()} <= load_profile().flat().keys()


def prepared(bench, folder, settings):
    given = {"data.packing": False} | settings
    job = prepare(
        bench.checkpoint("llama"), bench.profile(given), output=folder / "o", workspace=folder / "w"
    )
    bench.jobs[folder.name] = job
    return job.profile.train, bench.trained(folder.name).warnings


def test_epochs_come_to_steps_and_many_of_them_to_a_warning(bench, tmp_path):
    rows = {"data.path": write_lines(tmp_path / "c.jsonl", [chat("Hi", str(n)) for n in range(20)])}
    train, warnings = prepared(bench, tmp_path, rows | {"train.epochs": 3})
    assert (train.steps, warnings) == (8, [])
    assert (
        "ends after step 2, within" in prepared(bench, tmp_path, rows | {"train.epochs": 0.5})[1][0]
    )
    assert (
        "the data repeats 80 times" in prepared(bench, tmp_path, rows | {"train.steps": 200})[1][0]
    )


def test_wsd_is_stable_until_its_last_steps_whatever_the_length():
    def rates(steps):
        given = {"schedule": "wsd", "warmup_steps": 2, "decay_steps": 3, "lr": 4, "steps": steps}
        train = profile_of({f"train.{name}": value for name, value in given.items()}).train
        return [learning_rate(train, step) for step in range(1, steps + 1)]

    assert rates(7) == [2, 4, 4, 4, 3, 2, 1]
    assert rates(9) == [2, 4, 4, 4, 4, 4, 3, 2, 1]


@pytest.mark.parametrize(
    ("losses", "best", "stalled"),
    [
        ([3, 2, 2, 2], 1, True),
        ([3, 2, 4, 1], 3, False),
        ([1, 3, 2], 2, True),
        ([3, float("nan"), 2], 2, False),
    ],
)
def test_a_run_stalls_by_the_validations_since_its_best(losses, best, stalled):
    progress = Progress(identity={}, validation=dict(enumerate(losses)))
    train = profile_of({"train.early_stop": 2}).train
    assert (progress.best_step, progress.has_stalled(train)) == (best, stalled)


@pytest.fixture(scope="module")
def runs(bench):
    """They learn two answers by heart, and are validated on others."""
    few = write_lines(bench.folder / "few.jsonl", [chat("ab", "cdefgh"), chat("ba", "hgdcab")])
    fits = {"data.path": few, "data.validation": bench.chats, "train.validation_batches": 1}
    fits |= {
        "train.steps": 14,
        "train.lr": 3e-3,
        "train.validate_every": 1,
        "train.schedule": "constant",
    }
    wsd = {"train.schedule": "wsd", "train.decay_steps": 2, "train.keep_last": 1}
    best = {"train.keep_best": True, "train.early_stop": 2, "train.keep_last": 1}
    bench.run(
        1,
        {
            "overfits": Case(fits),
            "stops": Case(fits | best),
            "short": Case(wsd | {"train.steps": 5}),
            "extended": Case(wsd | {"train.steps": 7}, resumes="short", step=3),
            "long": Case(wsd | {"train.steps": 7}),
        },
    )
    return bench


def saved(bench, name):
    return [*map(checkpoints.step_of, checkpoints.iterations(bench.jobs[name].output))]


def test_a_run_that_overfits_warns_or_stops_and_keeps_its_best_step(runs):
    whole, stopped = (check_training(runs.trained(name), "") for name in ("overfits", "stops"))
    losses = whole.train.validation_losses
    assert [*losses] == [*range(15)]
    best = min(losses, key=losses.get)
    assert 0 < best == whole.train.best_step == stopped.train.best_step < 12
    assert any(f"at step {best} to {losses[14]:.4g} at step 14" in text for text in whole.warnings)

    assert stopped.train.losses == whole.train.losses[: best + 2]
    assert saved(runs, "stops") == [best, best + 2]
    assert stopped.holds(("train",))
    assert stopped.gates[0].metrics["validation_loss"] == losses[best]
    assert not any("validation" in text for text in stopped.warnings)
    job = runs.jobs["stops"]
    assert (
        checkpoints.step_of(checkpoints.last_iteration(job.output, job.profile.train)) == best + 2
    )


def test_a_run_is_extended_from_before_its_decay(runs):
    assert saved(runs, "short") == [3, 5]
    assert apart(runs.losses("extended"), runs.losses("long")) < 1e-6
