"""Sources of many habits are recognized, and get plugins that pass the gates without ranks."""

import pytest
from projects import forked

from megaferry.porting.gates import checks, knowledge
from megaferry.porting.gates.risks import risks
from megaferry.porting.generating import rendering
from megaferry.porting.reading import read_script
from megaferry.training.faults import ModelFault

MODEL, DATA = "source/model.py", "source/data.py"
RETURN, SAMPLE = "return logits, loss", "return chunk[:-1], chunk[1:]"
LOSS, LOADER = "cross_entropy(logits.mT, targets)", "def from_pretrained(cls, folder):"
INIT = "def __init__(self, vocab, width, depth, context):"
PADDED = "return chunk[:-1], chunk[1:] * (torch.arange(self.window) <= index % 29)"
SCORE = "def score(out, y):\n    return functional.cross_entropy(out[0].mT, y)\nclass Block"
CONFIG_INIT = """def __init__(self, config: GPTConfig):
        vocab, width, depth, context = vars(config).values()"""
CONFIG = """from dataclasses import dataclass
@dataclass
class GPTConfig:
    vocab: int
    width: int
    depth: int
    context: int
class TinyLM"""

#: Edits of the text example, hints, and some of what the probe must then find.
HABITS = {
    "as it is": (
        [],
        {},
        {"loss": "output[1]", "items": None, "splits": True, "blocks": ["Block"]}
        | {"tied": [["wte.weight", "head.weight"]]},
    ),
    "loss as an attribute": (
        [(MODEL, RETURN, "return __import__('types').SimpleNamespace(loss=loss, logits=logits)")],
        {},
        {"loss": "output.loss"},
    ),
    "loss alone": ([(MODEL, RETURN, "return loss")], {}, {"loss": "output"}),
    "loss beside an accuracy": (
        [(MODEL, RETURN, "return (logits.argmax(-1) == targets).float().mean(), loss")],
        {},
        {"loss": "output[1]"},
    ),
    "two losses, and a hint": (
        [(MODEL, RETURN, "return loss * 2, loss")],
        {"model": {"loss": 0}},
        {"loss": "output[0]"},
    ),
    "loss in the script": (
        [
            (MODEL, "idx, targets=None):", "idx):\n        targets = None"),
            (MODEL, RETURN, "return logits"),
        ],
        {"model": {"loss": "cross_entropy"}},
        {"for_loss": ["target"]},
    ),
    "loss in a function": (
        [
            (MODEL, "idx, targets=None):", "idx):\n        targets = None"),
            (
                MODEL,
                "class Block",
                SCORE,
            ),
        ],
        {"model": {"loss": "model.py:score"}},
        {"loss": "model_py.score(output, target)"},
    ),
    "summed loss": ([(MODEL, LOSS, f"{LOSS[:-1]}, reduction='sum')")], {}, {"summed": True}),
    "padding with zeros": (
        [(MODEL, LOSS, f"{LOSS[:-1]}, ignore_index=0)"), (DATA, SAMPLE, PADDED)],
        {},
        {"items": "(targets != 0).sum()", "splits": True},
    ),
    "dropout": (
        [(MODEL, "x = block(x)", "x = functional.dropout(block(x), 0.1, self.training)")],
        {},
        {"items": None, "splits": False},
    ),
    "a layer that is passed over": (
        [(MODEL, "in self.blocks:", "in self.blocks[: 1 + (len(idx) > 2)]:")],
        {},
        {"blocks": []},
    ),
    "fields of other names": (
        [(DATA, SAMPLE, "return {'labels': chunk[1:], 'id': index, 'input_ids': chunk[:-1]}")],
        {},
        {"fields": {"idx": 'batch["input_ids"]', "targets": 'batch["labels"]'}, "unused": ["id"]},
    ),
    "fields in order": (
        [(DATA, SAMPLE, "return {'now': chunk[:-1], 'then': chunk[1:]}")],
        {},
        {"guessed": ["idx", "targets"]},
    ),
    "fields by a hint": (
        [(DATA, SAMPLE, "return chunk[1:], chunk[:-1]")],
        {"dataset": {"fields": {"idx": 1, "targets": 0}}},
        {"fields": {"idx": "batch[1]", "targets": "batch[0]"}},
    ),
    "the batch as one argument": (
        [(MODEL, "idx, targets=None):", "batch):\n        idx, targets = batch")],
        {},
        {"fields": {"batch": "batch"}},
    ),
    "a collate method": (
        [
            (
                DATA,
                SAMPLE,
                f"{SAMPLE}\n    def collate(self, s):\n        return [*map(torch.stack, zip(*s))]",
            )
        ],
        {},
        {"collate": "dataset.collate(samples)"},
    ),
    "a path that must be a Path": (
        [(MODEL, 'Path(folder, "model.pt")', 'folder / "model.pt"')],
        {},
        {"load": "model_py.TinyLM.from_pretrained(path, **extra)"},
    ),
    "no loader": (
        [(MODEL, LOADER, "def unused(cls, folder):")],
        {},
        {"load": 'with_weights(model_py.TinyLM(**read_config(path) | extra), path / "model.pt")'},
    ),
    "a config class": (
        [
            (MODEL, LOADER, "def unused(cls, folder):"),
            (MODEL, "class TinyLM", CONFIG),
            (
                MODEL,
                INIT,
                CONFIG_INIT,
            ),
        ],
        {},
        {"from_config": "model_py.TinyLM(model_py.GPTConfig(**read_config(path) | extra))"},
    ),
    "arguments by a hint": (
        [(DATA, "window=32):", "window, notes):\n        Path(notes).read_text()")],
        {"dataset": {"args": {"window": 8, "notes": "{model_path}/config.json"}}},
        {"shapes": {"idx": "int64[6, 8]", "targets": "int64[6, 8]"}},
    ),
    "a new layer, and a hint": (
        [
            (MODEL, "self.wte.weight =", "self.new = nn.Linear(2, 2)\n        self.wte.weight ="),
            (MODEL, '"model.pt")))', '"model.pt")), strict=False)'),
        ],
        {"model": {"untrained": "new.*"}},
        {"untrained": ["new.weight", "new.bias"]},
    ),
}


def assert_works(project, found):
    subject = project.job().subject
    forked(checks.functional, subject)
    forked(checks.reliability, subject, found)


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_is_recognized_and_adapted(text, habit):
    edits, hints, expected = HABITS[habit]
    for edit in edits:
        text.edit(*edit)
    text.say(hints=hints)
    found = text.generate()
    facts = dict(found.model) | dict(found.data)
    assert {name: facts[name] for name in expected} == expected
    assert_works(text, found)


def test_the_captioner_gets_its_images_its_collate_function_and_its_padding(captions):
    found = captions.generate()
    assert (
        found.data.build == "captioner_pictures_py.Pictures(path, image_root=image_root, **extra)"
    )
    assert found.data.collate == "captioner_text_py.pad_batch(samples)"
    assert found.model.items == "(labels[:, 1:] != -100).sum()"
    assert found.model.splits
    assert_works(captions, found)


def test_a_file_with_a_librarys_name_is_still_the_sources(text):
    (text.folder / DATA).rename(text.folder / "source/random.py")
    text.say(source_entrypoints={"dataset": "random.py:CharDataset"})
    assert_works(text, text.generate())


def test_fresh_weights_come_from_the_next_adaptation_where_the_loader_copies_them(text):
    copying = (
        'for n, t in torch.load(Path(folder, "model.pt")).items(): model.state_dict()[n].copy_(t)'
    )
    text.edit(MODEL, 'model.load_state_dict(torch.load(Path(folder, "model.pt")))', copying)
    text.edit(MODEL, '**json.loads(Path(folder, "config.json").read_text())', "256, 32, 2, 32")
    (text.folder / "build/weights/config.json").unlink()
    found, subject = text.generate(), text.job().subject
    with pytest.raises(ModelFault, match="gives the pretrained weights"):
        forked(checks.reliability, subject, found)
    last = rendering.adaptations(subject.spec, found)[-2]
    assert last == rendering.Adaptation("redrawn", ("Block",))
    subject.target.write("model", rendering.model_plugin(subject.spec, found, last))
    assert_works(text, found)


def test_a_claim_is_refuted_by_its_line_or_by_the_probe(text):
    found, spec = text.probe(), text.job().subject.spec
    claims = [*knowledge.claims(spec, read_script(text.file("source/train.py")), found)]
    assert {claim.about for claim in claims} == {"source"}
    assert not any(knowledge.refutation(claim, found) for claim in claims)
    other = found.model_copy(update={"first_loss": 0.0})
    assert [c.probe for c in claims if knowledge.refutation(c, other)] == ["first_loss"]
    text.edit("source/train.py", "import sys", "import os\nimport sys")
    assert [c.says for c in claims if knowledge.refutation(c, found)] == ["backward", "AdamW"]


def test_the_targets_own_plugins_are_ranked_and_a_shared_id_is_a_risk(text):
    found = text.generate()
    text.file("model").rename(text.file("model").with_name("earlier.py"))
    spec = text.job().subject.spec
    ranked = knowledge.similar(spec, found)
    assert [(case.name, case.kind) for case in ranked[:2]] == [
        ("tinylm", "plugin"),
        ("gpt2", "family"),
    ]
    assert any("earlier.py" in risk.text for risk in risks(spec, read_script(text.spec), found))
