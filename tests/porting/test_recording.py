"""Ports by a command, held to what the script itself does."""

import json
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from projects import forked, recorded, refusal

from commands import megaferry
from megaferry.training.backends.fsdp2.optimizer import averages_of

TRAIN = "source/train.py"
TERM = "loss = loss + 1e-3 * logits.logsumexp(-1).square().mean()"
START = """
import torch
from torch import nn

def pairs():
    while True:
        x = torch.randn(4, 3, 2)
        yield x, x.sum(-1, keepdim=True)
"""
HABITS = {
    "an update by hand, and carried state": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.GRU(2, 5, batch_first=True), nn.Linear(5, 1)
    def forward(self, x, state):
        hidden, state = self.rnn(x, state)
        return self.out(hidden), state

net, state, lr = Net(), torch.zeros(1, 4, 5), 0.1
for x, y in pairs():
    net.zero_grad()
    state = state.detach()
    guess, state = net(x, state)
    nn.functional.mse_loss(guess, y).backward()
    for p in net.parameters():
        p.data.add_(p.grad, alpha=-lr)
    lr *= 0.9
""",
    "a trainer class, noise, and an optimizer of its own": """
class Halving(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.add_(p.grad, alpha=-group["lr"] / 2)

class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + 0.1 * torch.randn_like(x))

class Trainer:
    def __init__(self):
        self.net, self.loss = Noisy(2, 1), nn.L1Loss()
        self.optimizer = Halving(self.net.parameters(), 0.1)
    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.loss(self.net(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.item()
    def run(self):
        for x, y in pairs():
            print(self.step(x, y))

Trainer().run()
""",
    "an idle weight, a part in eval mode, and statements on one line": """
net = nn.ModuleDict({"used": nn.Linear(2, 1), "late": nn.Linear(2, 1), "norm": nn.BatchNorm1d(3)})
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = net
    def forward(self, x):
        x = self.parts["norm"](x)
        return self.parts["used"](x) + (self.parts["late"](x) if x.sum() > 0 else 0)

model = Net()
net["norm"].eval()
optimizer = torch.optim.AdamW(model.parameters(), 0.1)
for n, (x, y) in enumerate(pairs()):
    x.add_(5 if n % 2 else -5)
    loss = (model(x) - y).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
""",
    "two modules, a teacher, and two optimizers": """
encoder, decoder, teacher = nn.Linear(2, 4), nn.Linear(4, 1), nn.Linear(2, 1)
first = torch.optim.SGD(encoder.parameters(), 0.1, momentum=0.9)
second = torch.optim.RMSprop(decoder.parameters(), 0.01)
for x, y in pairs():
    guess = decoder(encoder(x).tanh())
    with torch.no_grad():
        taught = teacher(x)
    loss = (guess - y).square().mean() + (guess - taught).abs().mean()
    first.zero_grad()
    second.zero_grad()
    loss.backward()
    first.step()
    second.step()
""",
}


def symptoms(evidence):
    return " ".join(case.symptom for case in evidence.failed_cases)


@pytest.fixture(scope="module")
def ported(prepared, tmp_path_factory):
    project = prepared["script"].copy(tmp_path_factory.mktemp("recorded") / "script")
    return project, project.port()


@pytest.mark.slow
def test_the_example_passes_and_says_what_it_did_about_dropout(ported):
    project, evidence = ported
    assert evidence.verdict == "passed", evidence.failed_cases
    assert "dropout was off on both sides" in evidence.summary
    assert not (project.folder / "source" / "average.pt").exists()


@pytest.mark.slow
def test_training_ends_with_the_weights_and_the_average_of_the_script(script, tmp_path):
    script.edit("source/model.py", "Dropout(0.1)", "Dropout(0.0)")
    script.edit(TRAIN, "model = ByteLM", "torch.manual_seed(3)\nmodel = ByteLM")
    assert script.port().verdict == "passed"
    flags = ["--profile", script.file("config"), "--set=train.steps=15", "--out", tmp_path / "run"]
    megaferry("train", *flags)
    source = shutil.copytree(script.folder, tmp_path / "plain") / "source"
    command = ["train.py", "--text=../build/corpus.txt", "--width=16", "--steps=15"]
    subprocess.run([sys.executable, *command], cwd=source, check=True)
    model = runpy.run_path(str(source / "model.py"))["ByteLM"](16)
    model.load_state_dict(torch.load(tmp_path / "run" / "weights" / "model.pt"))
    ours = torch.load(tmp_path / "run" / "weights" / "average.pt")
    torch.testing.assert_close(ours, torch.load(source / "average.pt"), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "symptom"),
    [
        pytest.param("* 0.001", "* 0.0", "loss", id="a loss term"),
        pytest.param("weight_decay=0.0,", "", "update", id="a decay group"),
        pytest.param(
            'return SCRIPT.schedule(step, "lr")',
            'return SCRIPT.schedule(1, "lr")',
            "update",
            id="the schedule",
        ),
        pytest.param("average = 0.9", "", "average", id="the average"),
    ],
)
def test_a_port_that_drops_something_fails(ported, old, new, symptom):
    project, _ = ported
    before = project.file("model").read_text()
    project.edit("model", old, new)
    try:
        evidence = project.port()
    finally:
        project.file("model").write_text(before)
    assert evidence.verdict == "failed"
    assert symptom in symptoms(evidence)


@pytest.mark.slow
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_is_ported(script, habit):
    script.file(TRAIN).write_text(START + HABITS[habit])
    evidence = script.port()
    assert evidence.verdict == "passed", evidence.failed_cases
    if "carried" in habit:  # The export's gate has to leave that state out.
        megaferry("train", "--profile", script.file("config"), "--out", script.folder / "run")
        assert json.loads(script.file("run/evidence.json").read_text())["verdict"] == "passed"


@pytest.mark.slow
def test_what_the_script_does_to_its_weights_besides_is_a_failed_case(script):
    script.edit(
        TRAIN, "    scheduler.step()", "    scheduler.step()\n    model.head.bias.data *= 0.99"
    )
    evidence = script.port()
    assert evidence.verdict == "failed"
    assert "head.bias" in symptoms(evidence)


@pytest.mark.slow
def test_a_loss_that_cannot_be_written_is_left_to_the_user_and_then_proven(script):
    long = "for _ in range(90):\n            loss = loss * 1.0"
    script.edit(TRAIN, TERM, long)
    assert script.port().verdict == "failed"
    own = "torch.nn.functional.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten())"
    script.edit("model", "loss = None", f"loss = {own} / 2")
    evidence = script.port()
    assert evidence.verdict == "passed", evidence.failed_cases


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("import copy", "import no_such_package", "Install that package"),
        ("ByteLM(args.width)", "ByteLM(args.width).cuda()", "--device=cpu"),
        ("args.text.read_bytes()", "1 / 0", "ZeroDivisionError"),
        ("    optimizer.step()\n", "", "never changed its weights"),
        ("range(args.steps)", "range(1)", "only once"),
    ],
)
@pytest.mark.slow
def test_a_script_that_does_not_train_gets_its_cause(script, tmp_path, old, new, said):
    script.edit(TRAIN, old, new)
    assert said in forked(refusal, script.job().subject.spec, tmp_path)


def test_labels_that_would_go_to_a_mask_stop_a_port_without_a_command(text):
    model = text.file("source/model.py")
    model.write_text(
        model.read_text()
        + """

class Masked(TinyLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        logits, _ = super().forward(input_ids, input_ids)
        return logits, logits.square().mean()
"""
    )
    text.say(source_entrypoints={"model": "model.py:Masked"})
    evidence = text.port()
    assert evidence.verdict == "failed"
    assert "goes to attention_mask" in symptoms(evidence)


LOOP = """
data = [(torch.rand(4, 2) * 255, torch.randn(4, 1)) for _ in range(7)]
net, drop = nn.Linear(2, 1), nn.Dropout(0.5)
optimizer = torch.optim.Adam(net.parameters(), 0.1)
{before}
for epoch in range(3):
    for n, (x, y) in enumerate(data):
        {each}
        nn.functional.mse_loss(drop(net(x)), y).backward()
        if {ends}:
            optimizer.step()
            optimizer.zero_grad()
    {after}
"""


def looped(project, before="", each="pass", ends="True", after="pass"):
    project.file(TRAIN).write_text(
        START + LOOP.format(before=before, each=each, ends=ends, after=after)
    )
    (folder := project.file("build/report")).mkdir()
    return forked(recorded, project.job().subject.spec, folder)


def test_a_line_that_changes_a_batch_unseen_is_caught(script):
    found = looped(script, each="torch.div(x, 255, out=x)")
    assert found == "at step 1 the whole loop has other batches"


def test_dropout_outside_the_model_and_a_scheduler_of_any_class_are_kept(script):
    before = """
class Tenth:
    def __init__(self): self.optimizer = optimizer
    def step(self): self.optimizer.param_groups[0].update(lr=0.01)
schedule = Tenth()"""
    found, steps = looped(script, before, "x.div_(255)", after="schedule.step()")
    assert any("dropout(output, 0.5, True)" in line for line in found.forward)
    assert [rate for _, rate in steps] == [0.1] * 7 + [0.01] * 2


def test_a_step_ends_with_the_scripts_and_a_later_unfreezing_is_named(script):
    script.say(acceptance={"steps": 3})
    found, steps = looped(script, ends="n % 2 or n == 6", after="net.requires_grad_(True)")
    assert [count for count, _ in steps] == [2, 2, 2, 1] * 2 + [2]
    assert [line.text for line in found.unfollowed] == ["net.requires_grad_(True)"]


def test_what_a_script_writes_in_and_around_its_folder_stays_in_the_copy(script):
    for name in ("source/large.pt", "build/old.pt", "build/log.txt"):
        script.file(name).write_bytes(bytes(17 << 20 if "large" in name else 5))
    before = """
import os, signal
signal.signal(signal.SIGTERM, print)
assert open("../build/corpus.txt").read()
open("../build/log.txt", "a").write("more")
os.rename("../build/old.pt", "../build/older.pt")
torch.save(obj=data, f="large.pt")
torch.save(torch.load("large.pt"), "../build/cache.pt")
data = torch.load("../build/cache.pt")"""
    looped(script, before)
    sizes = {
        p.name: p.stat().st_size for p in script.folder.glob("*/*") if p.suffix in (".pt", ".txt")
    }
    assert sizes.keys() == {"large.pt", "old.pt", "log.txt", "corpus.txt"}
    assert (sizes["large.pt"], sizes["log.txt"]) == (17 << 20, 5)


def test_a_plugin_without_optimizers_may_have_an_attribute_named_average():
    model = torch.nn.Linear(1, 1)
    model.average = 0.5
    assert averages_of(model) == {}
