"""Planted faults: each goes to its owner, and its recheck command shows it again."""

from dataclasses import dataclass, field

import pytest
from projects import forked, run_command

from commands import files_in
from megaferry.porting.gates import checks, local
from megaferry.porting.untouched import hashes
from megaferry.training.faults import Fault

MODEL, DATA = "source/model.py", "source/data.py"
RETURN, SAMPLE = "return logits, loss", "return chunk[:-1], chunk[1:]"
NEW_LAYER = (MODEL, "self.wte.weight =", "self.new = nn.Linear(2, 2)\n        self.wte.weight =")


@dataclass
class Planted:
    """Edits of the source, or of a generated file, which is named by its owner."""

    owner: str
    gate: str
    symptom: str
    edits: list = field(default_factory=list)
    overrides: tuple = ()

    def plant(self, project):
        found = None if self.gate == "knowledge" else project.generate()
        for edit in self.edits:
            project.edit(*edit)
        return found


FAULTS = {
    "weights that do not load": Planted("model", "knowledge", "Missing key", [NEW_LAYER]),
    "weights that are passed over in silence": Planted(
        "model",
        "knowledge",
        "new.weight",
        [NEW_LAYER, (MODEL, '"model.pt")))', '"model.pt")), strict=False)')],
    ),
    "weights that are never read": Planted(
        "model", "knowledge", "without their weights", [(MODEL, "model.load_state_dict(", "(")]
    ),
    "no loss": Planted("model", "knowledge", "no scalar loss", [(MODEL, RETURN, "return logits")]),
    "a detached loss": Planted(
        "model", "knowledge", "detached", [(MODEL, RETURN, f"{RETURN}.detach()")]
    ),
    "two losses": Planted(
        "model", "knowledge", "several", [(MODEL, RETURN, "return loss, loss * 2")]
    ),
    "a model that does not parse": Planted(
        "model", "knowledge", "SyntaxError", [(MODEL, RETURN, "(")]
    ),
    "a plugin without .loss": Planted(
        "model",
        "functional",
        "whose .loss is None",
        [("model", "Output(loss=output[1])", "output")],
    ),
    "a plugin that scales the loss": Planted(
        "model", "parity", "the loss is", [("model", "output[1]", "output[1] * 1.001")]
    ),
    "a plugin that scales the gradient": Planted(
        "model",
        "parity",
        "the gradient of",
        [("model", "output[1]", "output[1] * 1.001 - output[1].detach() * 0.001")],
    ),
    "samples that do not stack": Planted(
        "data", "knowledge", "equal size", [(DATA, "// self.window", "// self.window + 1")]
    ),
    "a missing field": Planted(
        "data", "knowledge", "needs targets", [(DATA, SAMPLE, "return {'idx': chunk[:-1]}")]
    ),
    "a sample that does not read": Planted(
        "data", "knowledge", "reading sample 7", [(DATA, SAMPLE, f"1 / (index - 7); {SAMPLE}")]
    ),
    "a cache in the source": Planted(
        "data",
        "knowledge",
        "never writes",
        [(DATA, "window=32):", "window=32):\n        Path(__file__ + '.cache').write_text('')")],
    ),
    "another dataset type": Planted(
        "data", "functional", "dataset_type is 'x'", [("config", "type: tinylm", "type: x")]
    ),
    "a plugin that drops a field": Planted(
        "data", "functional", "'targets'", [("data", '"targets": batch[1],', "")]
    ),
    "a plugin that changes a field": Planted(
        "data", "parity", "targets of the samples", [("data", "batch[1]", "batch[0]")]
    ),
    "another model id": Planted(
        "config", "functional", "model_id is 'x'", [("config", "model_id: tinylm", "model_id: x")]
    ),
    "a plugin that is not listed": Planted(
        "config", "functional", "registers a dataset", [("config", "_data.py", "_model.py")]
    ),
    "an id that is registered twice": Planted(
        "config",
        "functional",
        "registered twice",
        [("model", "@register_model", '@register_model("tinylm")\n@register_model')],
    ),
    "an unknown key in a strict section": Planted(
        "config", "functional", "model.width is unknown", [("config", "  extra: {}", "  width: 3")]
    ),
    "an extra key that the source refuses": Planted(
        "config", "functional", "model.extra.width", overrides=("model.extra.width=3",)
    ),
    "a plugin that swallows extra keys": Planted(
        "config", "reliability", "had no effect", [("data", "str(path), **extra", "str(path)")]
    ),
}
QUICK_RECHECKS = ("weights that do not load", "another dataset type", "another model id")


@pytest.mark.parametrize("name", [name for name in FAULTS if FAULTS[name].gate != "parity"])
def test_a_fault_goes_to_its_owner(text, name):
    planted = FAULTS[name]
    found, source = planted.plant(text), files_in(text.folder / "source")
    subject = text.job(*planted.overrides).subject
    gate = {
        "knowledge": text.probe,
        "functional": lambda: forked(checks.functional, subject),
        "reliability": lambda: forked(checks.reliability, subject, found),
    }[planted.gate]
    with pytest.raises(Fault) as raised:
        gate()
    assert (raised.value.owner, planted.symptom in raised.value.cause) == (planted.owner, True), (
        raised.value
    )
    assert raised.value.remedy
    assert files_in(text.folder / "source") == source


def assert_shown(evidence, planted):
    (case,) = evidence["failed_cases"]
    assert (case["gate"], case["owner"]) == (planted.gate, planted.owner), case
    assert planted.symptom in case["symptom"]
    return case


@pytest.mark.parametrize("name", QUICK_RECHECKS)
def test_a_recheck_shows_a_fault_and_writes_nothing(text, name):
    planted = FAULTS[name]
    planted.plant(text)
    before = files_in(text.folder)
    ran = run_command(text.job().subject.command("--gate", planted.gate), "--json")
    assert ran.status == 1, ran.stderr
    assert_shown(ran.json, planted)
    assert files_in(text.folder) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_port_stops_at_a_fault_and_its_recheck_command_reproduces_it(text, name):
    planted = FAULTS[name]
    planted.plant(text)
    evidence = text.port(*planted.overrides)
    case = assert_shown(evidence.model_dump(), planted)
    statuses = [gate.status for gate in evidence.gates]
    assert set(statuses[statuses.index("failed") + 1 : -1]) == {"skipped"}
    ran = run_command(case["recheck_command"], "--json")
    assert ran.status == 1, ran.stderr
    assert assert_shown(ran.json, planted)["symptom"] == case["symptom"]


@pytest.mark.parametrize(
    ("statement", "ending"),
    [
        ("__import__('os')._exit(7)", "the status 7"),
        pytest.param("__import__('time').sleep(600)", "within 20 s", marks=pytest.mark.slow),
    ],
)
def test_code_that_takes_the_probe_down_still_has_an_owner(text, statement, ending):
    text.edit(DATA, SAMPLE, statement)
    text.say(acceptance={"timeout": 20})
    evidence = text.port()
    (case,) = evidence.failed_cases
    assert (case.owner, case.gate) == ("data", "knowledge")
    assert case.symptom.startswith("reading sample 0")
    assert case.symptom.endswith(ending)
    assert not any((text.folder / "build/target").iterdir())
    assert (text.out / "architecture_chain.md").exists()
    assert not (text.out / "entrypoint_checklist.md").exists()


def test_a_change_to_the_source_fails_its_gate(text, tmp_path):
    subject = text.job().subject
    before = hashes(subject.spec.source_repo_path)
    text.edit(DATA, "window=32", "window=16")
    found = local.check_untouched(subject, before, tmp_path / "work")
    assert found.gates[0].status == "failed"
    assert found.failed_cases[0].symptom.endswith("data.py")
