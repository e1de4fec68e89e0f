"""The record, and the pages drawn from it."""

import json
import math
from html.parser import HTMLParser

import pytest
from pandera.errors import SchemaErrors

from megaferry.profiles import InputError
from megaferry.validation import Evidence, schemas
from megaferry.validation.evidence import (
    VERIFICATION,
    FailedCase,
    Findings,
    Gate,
    LayerError,
    Location,
    Training,
    judged,
    skipped,
)
from megaferry.validation.reports.pages import write_reports

HOSTILE = "<script>alert(1)</script> | [link](x) `a`\n# heading \x1b[31m"


def passing(*names):
    return sum((judged(name, [], {"error": 0}, {"error": 1}) for name in names), Findings())


def failing():
    case = FailedCase(
        gate="logits",
        owner="model",
        location=Location(layer=0, tensor=HOSTILE),
        symptom=HOSTILE,
        fix_actions=[HOSTILE],
        recheck_command=HOSTILE,
    )
    errors = [
        LayerError(probe="text", module="embedding", error=0.0, limit=1e-6),
        LayerError(probe="text", layer=0, module="mlp", error=math.nan, limit=1e-6),
    ]
    extra = Findings(
        layer_errors=errors, train=Training(losses=[2.0, math.inf]), provenance={"m": HOSTILE}
    )
    findings = judged("logits", [case], {"error": math.nan}, {"error": 1}, [HOSTILE]) + extra
    return Evidence.conclude(findings, VERIFICATION, model=HOSTILE)


def test_skipped_gate_is_never_a_pass():
    findings = passing("coverage", "round_trip") + skipped("logits", "no reason to")
    assert Evidence.conclude(findings, VERIFICATION, model="m").verdict == "failed"
    findings = passing(*VERIFICATION) + skipped("tokenizer", "there is none")
    assert Evidence.conclude(findings, VERIFICATION, model="m").verdict == "passed"


@pytest.mark.parametrize("figure", [math.nan, math.inf, 1.5, None])
def test_figure_beyond_its_limit_or_not_finite_fails(figure):
    assert judged("logits", [], {"error": figure}, {"error": 1}).gates[0].status == "failed"


def test_record_is_strict_json_that_reads_back(tmp_path):
    write_reports(failing(), tmp_path)
    stored = json.loads((tmp_path / "evidence.json").read_text(), parse_constant=pytest.fail)
    assert (stored["format"], stored["train"]["losses"]) == (1, [2.0, None])
    assert stored["failed_cases"][0]["location"].keys() == {"layer", "tensor"}
    assert "mlflow" not in stored
    assert Evidence.read(tmp_path).failed_cases == failing().failed_cases

    (tmp_path / "evidence.json").write_text(json.dumps(stored | {"format": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        Evidence.read(tmp_path)


def test_text_stays_text_and_the_page_needs_no_network(tmp_path):
    write_reports(failing(), tmp_path)
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((tmp_path / "report.html").read_text())
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert [a["src"][:5] for tag, a in tags if tag == "img"] == ["data:", "data:"]
    for name in ("verification_report.md", "failed_cases.md"):
        text = (tmp_path / name).read_text()
        prose = "\n".join(line for line in text.splitlines() if not line.startswith("    "))
        assert "&lt;script&gt;" in prose
        assert not any(markup in prose for markup in ("<script>", "[link](", "\n# heading"))
        assert "\x1b" not in text


def test_failed_cases_go_when_the_verdict_turns(tmp_path):
    write_reports(failing(), tmp_path)
    write_reports(Evidence.conclude(passing(*VERIFICATION), VERIFICATION, model="m"), tmp_path)
    assert not (tmp_path / "failed_cases.md").exists()


@pytest.mark.parametrize(
    "gate",
    [
        Gate(name="logits", status="passed", metrics={"error": 2.0}, limits={"error": 1.0}),
        Gate(name="logits", status="passed", metrics={"error": None}, limits={"error": 1.0}),
        Gate(name="logits", status="skipped"),
    ],
)
def test_evidence_that_contradicts_itself_is_not_written(gate, tmp_path):
    with pytest.raises(SchemaErrors):
        write_reports(Evidence.conclude(Findings(gates=[gate]), (), model="m"), tmp_path)
    assert not list(tmp_path.iterdir())


def test_schemas_report_every_bad_row():
    good = {"side": "source", "fate": "moved", "dtype": "float32", "elements": 4, "planned": 4}
    changes = [{}, {"planned": 3}, {"dtype": "int8"}, {"fate": ""}]
    rows = [good | {"name": str(i)} | change for i, change in enumerate(changes)]
    assert list(schemas.violations(schemas.MANIFEST, rows)) == [1, 2, 3]
    moves = [{"name": "a", "read": 2, "written": 2}, {"name": "b", "read": 2, "written": 3}]
    assert schemas.violations(schemas.PLAN, moves) == {1: "has a move between unequal boxes"}
