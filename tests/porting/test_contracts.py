"""The knowledge gate tries the plugins' contracts on the backend, and fails if one is broken."""

import pytest
from broken_contracts import failures
from projects import forked

from megaferry.porting.gates.contracts import CONTRACTS
from megaferry.porting.gates.local import check_knowledge
from megaferry.validation.reports.deliverables import write_deliverables


def test_the_backend_keeps_every_contract():
    assert forked(failures, None) == dict.fromkeys(CONTRACTS)


@pytest.mark.parametrize("topic", CONTRACTS)
def test_a_broken_contract_fails_its_own_trial_and_no_other(topic):
    assert [name for name, failure in forked(failures, topic).items() if failure] == [topic]


@pytest.mark.parametrize(
    ("damage", "symptom", "refuted"),
    [
        ("torch.optim.AdamW = torch.optim.Adam", "a step is not that of AdamW", 1),
        pytest.param(
            "del torch.distributed.HashStore",
            "not be tried",
            len(CONTRACTS),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_broken_contract_fails_the_gate_and_is_not_blamed_on_the_source(
    text, tmp_path, monkeypatch, damage, symptom, refuted
):
    (tmp_path / "sitecustomize.py").write_text(f"import torch\n{damage}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = check_knowledge(text.job().subject, tmp_path / "work")
    (gate,) = found.gates
    assert gate.status == "failed"
    assert (gate.metrics["failed_probes"], gate.metrics["refuted_claims"]) == (0, refuted)
    assert all(c.owner == "environment" and symptom in c.symptom for c in found.failed_cases)
    write_deliverables(found, "tinylm", text.out)
    assert symptom in (text.out / "architecture_chain.md").read_text()
