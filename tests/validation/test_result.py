"""The result in words, the model card, and the report in a real browser."""

import re

import pytest
import yaml

from browser import chromium, text_of
from megaferry.bridge import AutoBridge
from megaferry.common import owned
from megaferry.profiles import load_profile
from megaferry.validation.evidence import Evidence, Findings, RankSpeed, Training, judged
from megaferry.validation.reports.card import write_card
from megaferry.validation.reports.pages import write_reports
from megaferry.validation.reports.result import findings_of, sentences
from tiny import edit_tensors, save_tiny
from verifying import verified


def trained(after):
    speeds = [
        RankSpeed(
            step=step, rank=rank, node="n", relative=score, individual=0.9, is_straggler=score < 0.7
        )
        for step, rank, score in ((1, 0, 1), (1, 1, 0.83), (2, 0, 1), (2, 1, 0.41))
    ]
    record = Training(
        losses=[3, 2],
        validation_losses={0: 2.5, 2: after},
        speeds=speeds,
        speed_thresholds={"relative": 0.7, "individual": 0.65},
    )
    gates = judged("train", [], {"validation_loss": after}, {}) + judged("export", [], {}, {})
    return gates + Findings(train=record)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    checkpoint = AutoBridge.import_ckpt(source := save_tiny(folder / "a"), folder / "ckpt")
    edit_tensors(source, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(2))
    return verified(source, checkpoint)


def test_one_wrong_tensor_is_one_finding_and_two_are_two(faulty):
    (finding,) = findings_of(faulty)
    assert finding.gates == "round_trip, logits, gradients"
    assert sentences(faulty) == ["The checkpoint is not the same model as its source."]
    first = faulty.failed_cases[0]
    other = first.model_copy(update={"location": first.location.model_copy(update={"layer": 2})})
    assert len(findings_of(Findings(failed_cases=[other, *faulty.failed_cases]))) == 2


@pytest.mark.parametrize(("after", "verdict"), [(2.25, "helped"), (2.75, "did not help")])
def test_it_says_whether_training_helped_and_where_the_model_is(after, verdict):
    evidence = Evidence.conclude(trained(after), ("train",), model="m", paths={"hf": "run/hf"})
    assert sentences(evidence) == [
        f"Training {verdict}: the held-out loss went from 2.5 to {after}.",
        "The export is the model that was trained.",
        "The trained model: run/hf",
    ]


def test_the_card_has_the_base_the_data_the_settings_and_the_verdict(tmp_path):
    profile = load_profile([], ["data.path=/private/<b>chats.jsonl", "lora.rank=3"])
    write_card(tmp_path, trained(2.25), profile, "org/base@abc", on_hub=True)
    _, header, text = (card := tmp_path / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["base_model"] == "org/base"
    for words in ("`abc`", "`<b>chats.jsonl`", "`lora.rank` | `3`", "| passed:", "Training helped"):
        assert words in text
    assert "private" not in text

    owned.remove(tmp_path)
    tmp_path.mkdir(exist_ok=True)
    card.write_text("mine")
    write_card(tmp_path, trained(2.25), profile, "base", on_hub=False)
    assert card.read_text() == "mine"


@pytest.mark.parametrize(("width", "dark"), [(360, True), (1200, False)])
def test_the_report_reads_on_a_phone_and_in_the_dark(faulty, width, dark, tmp_path):
    write_reports(Evidence.conclude(faulty + trained(2.25), (), model=faulty.model), tmp_path)
    with chromium(width, dark=dark) as page:
        page.get((tmp_path / "report.html").as_uri())
        assert page.execute_script("return document.documentElement.scrollWidth") <= width
        # No figure's name is squeezed into a column of single letters.
        assert max(c.size["height"] for c in page.find_elements("css selector", ".gate td")) < 100
        paper, ink = (
            int(
                re.findall(
                    r"\d+", page.find_element("tag name", "body").value_of_css_property(name)
                )[0]
            )
            for name in ("background-color", "color")
        )
        assert (ink - paper if dark else paper - ink) > 180
        assert len(page.find_elements("class name", "case")) == 1
        assert "not the same model" in text_of(page)[:300]
        speeds = page.find_element("class name", "speeds").text.splitlines()
        assert speeds[1:] == ["0 n 1.00 0.90", "1 n 0.41 0.90", "Threshold 0.70 0.65"]
