"""Tiny models with a tokenizer, chats of uneven length, and ways to train them."""

import json
import os
import random
import string
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import engine as harness
from megaferry.bridge import AutoBridge
from megaferry.profiles import load_profile
from megaferry.training.backends import checkpoints
from megaferry.training.backends.adapters import initial_a, plan_adapter_export
from megaferry.training.data.batches import IGNORED, Batches
from megaferry.training.data.vocabulary import Vocabulary
from megaferry.training.events import Finished, Follower, Note, Step
from megaferry.training.launch.launcher import launch
from megaferry.training.launch.supervision import Launch
from megaferry.training.run import Trained, prepare
from predicting import save_predicting
from tiny import SIGMOID_EXPERTS, has_experts, hf_model, save_tiny
from tiny_vision import VISION, hf_vision_model, save_tiny_vision

SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>"]
TEMPLATE = (
    "{% for m in messages %}"
    "{{ '<|assistant|>' if m.role == 'assistant' else '<|user|>' }}\n{{ m.content | trim }}</s>\n"
    "{% endfor %}{{ '<|assistant|>\n' if add_generation_prompt }}"
)
#: Every part of the optimizer is at work: warm-up, decay, weight decay and clipping.
RECIPE = {
    "train.recipe": "sft",
    "train.steps": 4,
    "train.seq_len": 48,
    "train.global_batch": 8,
    "train.lr": 1e-3,
    "train.schedule": "cosine",
    "train.warmup_steps": 2,
    "train.weight_decay": 0.1,
    "train.clip_grad": 0.5,
    "machine.gpus": 0,
}


def tiny_tokenizer(template=TEMPLATE):
    """One token for each character, 101 in all."""
    tokens = [*SPECIAL, *string.printable[:95], "\n"]
    core = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [], unk_token="<unk>"))
    core.add_special_tokens(SPECIAL)
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def words_of(tokenizer, profile, size=None, stops=()):
    """A vocabulary with this tokenizer, which is not loaded again."""
    stated = (tokenizer.chat_template, tokenizer.backend_tokenizer.to_str()) if tokenizer else ()
    assets = {"tokenizer_config.json": repr(stated).encode()}
    assets["generation_config.json"] = json.dumps({"eos_token_id": stops}).encode()
    words = Vocabulary(assets, size or len(tokenizer), profile)
    words.tokenizer = tokenizer
    return words


def chat(*turns):
    roles = ("user", "assistant") * len(turns)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def profile_of(settings):
    return load_profile([], [f"{k}={json.dumps(v, default=str)}" for k, v in settings.items()])


@dataclass
class Case:
    """A job: its settings beside `RECIPE`, and a case from whose `step` it resumes."""

    settings: dict = field(default_factory=dict)
    model: str = "llama"
    resumes: str | None = None
    fault: str | None = None
    step: int = 2


_UNROUTED = {
    "num_experts_per_tok": SIGMOID_EXPERTS["n_routed_experts"],
    "n_group": 1,
    "topk_group": 1,
}
MODELS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"resid_pdrop": 0.0, "attn_pdrop": 0.0, "embd_pdrop": 0.0}),
    "dropout": ("gpt2", {}),
    # transformers gives the latent norms 1e-6, whatever the config says.
    "own_epsilon": ("deepseek_v3", {"rms_norm_eps": 1e-2}),
    # Every token passes every expert, so that rounding cannot send one elsewhere.
    **{f"unrouted_{name}": (name, _UNROUTED) for name in ("glm4_moe", "deepseek_v3")},
    "full_query": ("deepseek_v3", {"q_lora_rank": None}),
    "mtp_deepseek": ("deepseek_v3", {"depths": 2}),
    "mtp_glm": ("glm4_moe", {"depths": 1}),
    "mtp_next": ("qwen3_next", {"depths": 1}),
    "mtp_hybrid": ("qwen3_5_text", {"depths": 1, "tie_word_embeddings": True}),
    "mtp_hybrid_moe": ("qwen3_5_moe_text", {"depths": 1}),
}


class Workbench:
    def __init__(self, folder):
        self.folder, self.jobs = folder, {}
        self.source, self.checkpoint = cache(self._source), cache(self._checkpoint)
        self.exported = cache(self._exported)
        generator = random.Random(0)

        def words(most):
            return "".join(generator.choices("abcdefgh", k=generator.randint(1, most)))

        rows = [chat(*(words(14) for _ in range(generator.choice((2, 2, 4))))) for _ in range(120)]
        self.chats = write_lines(folder / "chats.jsonl", rows)

    def _source(self, model):
        if model in VISION:
            return save_tiny_vision(self.folder / "models" / model, model)
        family, changes = MODELS.get(model, (model, {}))
        save = save_predicting if model.startswith("mtp_") else save_tiny
        folder = save(self.folder / "models" / model, family, **changes)
        tiny_tokenizer().save_pretrained(folder)
        return folder

    def _checkpoint(self, model):
        return AutoBridge.import_ckpt(self.source(model), self.folder / "checkpoints" / model)

    def profile(self, settings):
        return profile_of(RECIPE | {"data.path": self.chats} | settings)

    def run(self, ranks, cases, on_event=None, *, engine=False):
        """Train these cases, in one launch.

        With `engine`, the ranks have Transformer Engine, and a case gets its layers unless it says
        `train.layers=local`.
        """
        listing = []
        for name, case in cases.items():
            folder = self.folder / "runs" / name
            split = [case.settings.get(f"parallel.{kind}", 1) for kind in ("tp", "pp", "cp")]
            replicas = {"parallel.dp": ranks // (split[0] * split[1] * split[2])}
            is_fsdp = case.settings.get("train.backend") == "fsdp2"
            self.jobs[name] = prepare(
                (self.source if is_fsdp else self.checkpoint)(case.model),
                self.profile(replicas | case.settings),
                output=folder / "trained",
                workspace=folder / "work",
            )
            resume = case.resumes and str(
                checkpoints.iteration(self.jobs[case.resumes].output, case.step)
            )
            listing.append(
                {"workspace": str(folder / "work"), "resume": resume, "fault": case.fault}
            )
        (workspace := self.folder / f"launch-{len(self.jobs)}").mkdir()
        (workspace / "cases.json").write_text(json.dumps(listing))
        environment = importing_tests(on_gpu=self.jobs[name].profile.machine.gpus != 0)
        if engine:
            paths = [*harness.in_ranks(), environment["PYTHONPATH"]]
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        program = "engine_jobs" if engine else "many_jobs"
        ended = launch(program, workspace, ranks, on_event, environment=environment)
        assert ended.exit_code == 0, ended.log.read_text()[-6000:]

    def trained(self, name):
        job = self.jobs[name]
        events = list(Follower(job.workspace).new())
        events += [Finished(rank=rank) for rank in range(job.layout.ranks)]
        return Trained(
            job, checkpoints.progress_of(job), events, Launch("", 0, events, Path(os.devnull))
        )

    def losses(self, name):
        return checkpoints.progress_of(self.jobs[name]).losses

    def steps(self, name):
        return [e for e in Follower(self.jobs[name].workspace).new() if isinstance(e, Step)]

    def notes(self, name):
        return [e.text for e in Follower(self.jobs[name].workspace).new() if isinstance(e, Note)]

    def metric(self, name, metric):
        return [step.metrics[metric] for step in self.steps(name) if metric in step.metrics]

    def seen(self, name, rank):
        return torch.load(self.jobs[name].workspace / f"seen{rank}.pt")

    def _exported(self, name):
        output = self.jobs[name].output
        return AutoBridge.from_megatron(output).save_hf_pretrained(output.with_name("hf"))

    def adapter(self, name):
        output = self.jobs[name].output
        if not (folder := output.with_name("adapter")).exists():
            plan_adapter_export(checkpoints.iterations(output)[-1], folder).run()
        return folder

    def peft_model(self, name, model, **changes):
        """The model with peft's own adapters, by a case's config and from its first values."""
        config = peft.LoraConfig.from_pretrained(self.adapter(name))
        vars(config).update(inference_mode=False, **changes)
        model = self.transformers_model(model) if isinstance(model, str) else model
        adapted = peft.get_peft_model(model, config)
        for path, module in adapted.base_model.model.named_modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                rank, inputs = module.lora_A.default.weight.shape
                start = initial_a(path, inputs, rank, self.jobs[name].profile.train.seed)
                module.lora_A.default.weight.data = torch.from_numpy(start)
        return adapted

    def transformers_model(self, model):
        return (hf_vision_model if model in VISION else hf_model)(self.source(model))


def importing_tests(*, on_gpu=False):
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    return {"PYTHONPATH": paths} | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})


def batches_of(job, pools=None):
    train = job.profile.train
    pools = pools or job.data.training
    return Batches(pools, size=train.global_batch, length=train.seq_len, seed=train.seed)


def unpacked(batch):
    """Give each sample of each pack a row of its own, so that none can attend to another."""
    inputs, labels = [], []
    for tokens, targets, positions in zip(*map(torch.from_numpy, batch[:3]), strict=True):
        starts = (positions == 0).nonzero().flatten()[1:].tolist()
        inputs += tokens.tensor_split(starts)
        labels += targets.tensor_split(starts)
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(inputs, batch_first=True), pad(labels, batch_first=True, padding_value=IGNORED)


def summed_loss(model, batch):
    inputs, targets = unpacked(batch)
    logits = model(inputs, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.mT, targets, reduction="sum")


def mean_loss(model, batch):
    return summed_loss(model, batch) / batch.learned


def plain_loop(model, job, loss_of=mean_loss, norms=None, batches=None, optimizer_of=None):
    """Train with transformers and AdamW alone, on a job's batches. Return the losses.

    `norms` gets those of the gradients.
    """
    train, batches = job.profile.train, batches or batches_of(job)
    norms = [] if norms is None else norms
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    decayed = {name for name, p in trained.items() if p.dim() > 1 and not name.endswith("bias")}
    groups = [
        {
            "params": [p for n, p in trained.items() if (n in decayed) == decays],
            "weight_decay": rate,
        }
        for decays, rate in ((True, train.weight_decay), (False, 0.0))
    ]
    optimizer = (optimizer_of or torch.optim.AdamW)(groups, lr=train.lr, eps=train.adam_eps)
    schedule = transformers.get_cosine_schedule_with_warmup(
        optimizer, train.warmup_steps, train.steps + 1
    )
    # transformers spends a step at a rate of zero, in which nothing is learned.
    optimizer.step()
    # A weight that a step does not reach has a gradient of zero, and so keeps its momentum.
    for weight in trained.values():
        weight.grad = torch.zeros_like(weight)
    losses = []
    for step in range(1, train.steps + 1):
        schedule.step()
        loss = loss_of(model.train(), batches.at(step))
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), train.clip_grad).item())
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        losses.append(loss.item())
    return losses


def apart(ours, theirs):
    """The largest difference between two lists of losses."""
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True))


def unbalanced(family):
    """Settings without the balancing that transformers does not do."""
    if not has_experts(MODELS.get(family, [family])[0]):
        return {}
    return {"train.balancing_loss": 0, "megatron.moe_router_bias_update_rate": 0}


def assert_same_run(bench, name, reference):
    assert apart(bench.losses(name), bench.losses(reference)) < 1e-5
    # Adam hides a gradient that is wrong by a factor, and its norm does not.
    for metric in ("grad_norm", "validation_loss", "balancing_loss"):
        ours, theirs = bench.metric(name, metric), bench.metric(reference, metric)
        assert bool(ours) == bool(theirs)
        assert ours == pytest.approx(theirs[-len(ours) :], rel=1e-4), metric
