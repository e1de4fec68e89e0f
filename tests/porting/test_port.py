"""`megaferry port`, as a user runs it, and the training of what it generates."""

import json

import pytest
import torch
import yaml
from projects import run_command

from commands import files_in, megaferry
from megaferry.porting.gates.contracts import CONTRACTS
from megaferry.profiles import InputError
from megaferry.tasks.gathering import export_checked
from megaferry.tasks.preflight.porting import GATES
from megaferry.tasks.preflight.request import Request
from megaferry.tasks.preflight.training import preflight_training
from megaferry.training.backends.checkpoints import iterations
from megaferry.training.job import Job

DELIVERABLES = {
    *("architecture_chain.md", "contract_matrix.yaml", "similar_case_selection.md"),
    *("preflight_risk_register.yaml", "source_target_inventory.yaml", "entrypoint_checklist.md"),
    *("compatibility_matrix.yaml", "reuse_vs_adapt.md", "changeset_manifest.yaml"),
    *(f"{owner}/acceptance_checklist.md" for owner in ("model", "data", "config")),
    *("migration_report.md", "risk_register.yaml", "next_actions.yaml"),
}
REPORTS = {"verification_report.md", "evidence.json", "report.html"}


def delivered(project):
    return {name for name in files_in(project.out) if not name.startswith(".")}


def assert_proven(evidence):
    gates = {gate["name"]: gate for gate in evidence["gates"]}
    assert {name: gate["status"] for name, gate in gates.items()} == dict.fromkeys(GATES, "passed")
    tried = [claim for claim in evidence["port"]["claims"] if claim["about"] == "contract"]
    assert [claim["topic"] for claim in tried] == [*CONTRACTS]
    parity = gates["parity"]["metrics"]
    assert (parity["ranks"], parity["steps"]) == (2, 5)
    assert max(parity["loss_error"], parity["gradient_error"]) < 1e-5
    assert gates["train"]["metrics"]["resume_error"] == 0
    assert [(c["name"], c["exit_code"]) for c in evidence["commands"]] == [(g, 0) for g in GATES]
    excerpt = evidence["commands"][GATES.index("parity")]["log_excerpt"]
    assert "step 1: loss error" in excerpt
    assert "rdzv_backend" not in excerpt


@pytest.fixture(scope="module")
def ported(prepared, tmp_path_factory):
    project = prepared["captions"].copy(tmp_path_factory.mktemp("ported") / "captions")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        return project, json.loads(project.port().to_json())


def test_the_captioner_is_ported_and_proven(prepared, ported):
    project, evidence = ported
    assert_proven(evidence)
    assert delivered(project) == DELIVERABLES
    assert files_in(project.folder / "source") == files_in(prepared["captions"].folder / "source")
    assert {*files_in(project.folder / "build/target")} == {
        *("plugins/captioner_model.py", "plugins/captioner_data.py", "configs/captioner.yaml")
    }


def test_the_deliverables_are_views_of_the_record(ported):
    project, evidence = ported
    for file, name in (("changeset_manifest", "changes"), ("compatibility_matrix", "items")):
        stored = yaml.safe_load((project.out / f"{file}.yaml").read_text())
        assert (stored["format"], stored[name]) == (1, evidence["port"][name])
    for owner in ("model", "data", "config"):
        checklist = (project.out / owner / "acceptance_checklist.md").read_text()
        checks = [check for check in evidence["port"]["checks"] if check["owner"] == owner]
        assert checklist.count("- [x]") == len(checks) > 3
        assert "- [ ]" not in checklist


def test_a_rerun_repeats_nothing(ported):
    project = ported[0]
    times = [project.file(owner).stat().st_mtime_ns for owner in ("model", "data", "config")]
    evidence = project.port()
    assert evidence.verdict == "passed"
    assert all(stage.reused for stage in evidence.stages)
    assert [project.file(o).stat().st_mtime_ns for o in ("model", "data", "config")] == times


def test_an_edit_is_kept_and_only_what_it_touches_is_repeated(ported):
    project, file = ported[0], ported[0].file("config")
    generated = file.read_text()
    file.write_text(edited := generated.replace("lr: 0.002", "lr: -1"))
    try:
        evidence = project.port()
        assert file.read_text() == edited
    finally:
        file.write_text(generated)
    assert [stage.name for stage in evidence.stages if not stage.reused] == ["functional"]
    assert evidence.failed_cases[0].owner == "config"
    assert (project.out / "config/proposed_captioner.yaml").read_text() in generated


def test_the_trained_weights_are_exported_under_the_sources_names(ported, tmp_path):
    job = Job.read(ported[0].job().workspace("run") / "ranks")
    found = export_checked(job, iterations(job.output)[-1], tmp_path / "weights", "")
    assert found.holds(("export",))
    before = torch.load(ported[0].folder / "build/checkpoint.pth")["weights"]
    after = torch.load(tmp_path / "weights/model.pt")
    assert after.keys() == before.keys()
    assert not any(after[name].equal(before[name]) for name in ("temperature", "output.weight"))


@pytest.mark.parametrize(
    ("model", "override", "message"),
    [
        (None, "model.model_id=other", "train.plugin registers captioner"),
        (None, "train.seq_len=64", "train.seq_len has no effect"),
        (None, "model.model_path=absent", "absent does not exist"),
        ("org/model", "train.steps=2", "would not be trained"),
    ],
)
def test_a_ported_profile_that_cannot_train_is_refused(ported, tmp_path, model, override, message):
    profiles = [str(ported[0].file("config"))]
    with pytest.raises(InputError, match=message):
        preflight_training(Request.of(model, str(tmp_path / "run"), profiles, [override]))
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("example", ["text", "captions"])
def test_an_example_ports_and_its_profile_then_trains_by_itself(example, request, tmp_path):
    from mlflow import MlflowClient

    project = request.getfixturevalue(example)
    ran = megaferry("port", project.spec, "--out", project.out, "--json")
    assert ran.status == 0, ran.stdout + ran.stderr
    assert_proven(evidence := ran.json)
    assert evidence == json.loads((project.out / "evidence.json").read_text())
    assert delivered(project) == DELIVERABLES | REPORTS
    tracking = evidence["mlflow"]
    logged = MlflowClient(tracking["tracking_uri"]).list_artifacts(tracking["run_id"])
    assert {artifact.path for artifact in logged} >= {name.split("/")[0] for name in DELIVERABLES}

    more = ("--set=train.steps=12", "--out", tmp_path / "run", "--json")
    ran = run_command(evidence["port"]["train_command"], *more)
    assert ran.status == 0, ran.stdout + ran.stderr
    losses = ran.json["train"]["losses"]
    assert losses[:5] == pytest.approx(evidence["train"]["losses"], abs=1e-6)
    assert losses[-1] < losses[0] - 0.5
    assert {gate["name"] for gate in ran.json["gates"]} == {"train", "stragglers", "export"}
    assert (tmp_path / "run/weights/model.pt").exists()


@pytest.mark.slow
def test_a_failure_gives_exit_1_and_failed_cases_until_it_is_mended(text):
    text.edit("source/data.py", "// self.window", "// self.window + 1")
    ran = megaferry("port", text.spec, "--out", text.out)
    assert ran.status == 1, ran.stderr
    assert "Traceback" not in ran.stderr
    assert "Owner: data" in (text.out / "failed_cases.md").read_text()
    (action,) = yaml.safe_load((text.out / "next_actions.yaml").read_text())["actions"]
    text.edit("source/data.py", "// self.window + 1", "// self.window")
    assert run_command(action["command"]).status == 0


@pytest.mark.slow
def test_a_token_in_the_settings_is_in_no_file(text):
    text.edit("source/data.py", "// self.window", "// self.window + 1")
    token = "hf_" + "k" * 34
    ran = megaferry("port", text.spec, "--out", text.out, "--set", f"model.extra.token={token}")
    assert ran.status == 1, ran.stderr
    assert "model.extra.token=" in (text.out / "next_actions.yaml").read_text()
    assert [name for name, held in files_in(text.folder).items() if token.encode() in held] == []
    assert token not in ran.stdout + ran.stderr


@pytest.mark.slow
def test_a_failure_goes_back_to_the_model_which_takes_its_next_adaptation(text):
    """A block's weight is used outside it, and dropout needs the ranks' own seeds."""
    outside = "x = functional.dropout(block(x), 0.1, self.training) * block.ln_1.weight"
    text.edit("source/model.py", "x = block(x)", outside)
    evidence = text.port()
    assert_proven(evidence.model_dump())
    (tried,) = evidence.port.changes[0].tried
    assert tried.startswith("each Block is a shard")
    assert "blocks = ()" in text.file("model").read_text()
    assert all(stage.reused for stage in text.port().stages)


@pytest.mark.slow
def test_parity_needs_the_count_of_a_padded_loss(captions):
    captions.generate()
    captions.edit("model", ", items=(labels[:, 1:] != -100).sum()", "")
    ran = run_command(captions.job().subject.command("--gate", "parity"), "--json")
    assert (ran.status, ran.json["failed_cases"][0]["owner"]) == (1, "model")
    assert ran.json["gates"][0]["metrics"]["gradient_error"] > 1e-3


@pytest.mark.slow
def test_state_outside_the_checkpoint_fails_the_resumed_run(text):
    counting = "self.calls = getattr(self, 'calls', 0) + self.training\n        x = self.wte(idx)"
    text.generate()
    text.edit("source/model.py", "x = self.wte(idx)", f"{counting} * self.calls")
    ran = run_command(text.job("parallel.dp=1").subject.command("--gate", "train"), "--json")
    assert ran.status == 1
    assert [(c["gate"], c["owner"]) for c in ran.json["failed_cases"]] == [("train", "model")]
