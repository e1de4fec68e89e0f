"""The settings of training."""

import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from .fsdp import DatasetParam
from .section import Affects, Many, Names, Needs, Section, setting

type Fraction = Annotated[float, Field(ge=0, lt=1)]
type Count = PositiveInt | None

_EXECUTION, _MEGATRON, _TOKENS = Affects.EXECUTION, Needs.MEGATRON, Needs.TOKENS


class Parallel(Section):
    """How the model and the batch are spread over ranks."""

    tags = (_EXECUTION,)

    tp: PositiveInt = setting(1, "Tensor parallelism.", _MEGATRON)
    pp: PositiveInt = setting(1, "Pipeline parallelism.", _MEGATRON)
    cp: PositiveInt = setting(1, "Context parallelism.", _MEGATRON)
    ep: PositiveInt = setting(
        1, "Expert parallelism. It divides `dp` x `cp` x `tp` / `etp`.", _MEGATRON
    )
    etp: Count = setting(
        None, "The same as `tp` within experts. It divides `tp`. Unset: `tp`.", _MEGATRON
    )
    dp: Count = setting(None, "Replicas. Unset: all GPUs that the batch allows, or 2 CPU ranks.")
    vp: PositiveInt = setting(1, "Virtual stages on each pipeline rank.", _MEGATRON)
    first_stage_layers: Count = setting(None, "Its layers. Unset: about an equal share.", _MEGATRON)
    last_stage_layers: Count = setting(None, "The same for the last stage.", _MEGATRON)
    sequence: bool | None = setting(
        None, "Sequence parallelism. Unset: on where `tp` > 1 and the length allows.", _MEGATRON
    )
    distributed_optimizer: bool | None = setting(
        None, "Shard the optimizer. Unset: on with replicas, but for adapters and Muon.", _MEGATRON
    )
    overlap: bool | None = setting(
        None, "Overlap the replicas' traffic with computing. Unset: likewise, on GPUs.", _MEGATRON
    )
    recompute: Literal["none", "selective", "full"] = setting(
        "none", "Compute what is cheap (`selective`) or each layer again in the backward pass."
    )


class Train(Section):
    """The training recipe."""

    recipe: Literal["pretrain", "sft", "lora", "dora"] = setting(
        "pretrain", "`pretrain` learns every token, and the others a chat's answers.", _TOKENS
    )
    objective: Literal["next_token", "dpo", "distill"] = setting(
        "next_token", "What is minimized.", _TOKENS
    )
    backend: Literal["megatron", "fsdp2"] = setting("megatron", "What holds the model.")
    plugin: Names = setting((), "Modules, or files ending in `.py`.", Affects.INPUTS, Needs.FSDP2)
    init: Literal["pretrained", "random"] = setting(
        "pretrained", "Random weights need only a config."
    )
    add_tokens: Names = setting((), "Special tokens to add, at the mean embedding.", _TOKENS)
    freeze: Names = setting(
        (), "`vision`, `projector`, `language`, or globs of Hugging Face's weight names.", _TOKENS
    )
    steps: PositiveInt = setting(6, "Optimizer steps.", _EXECUTION)
    epochs: PositiveFloat | None = setting(
        None, "Passes over the data, in place of `steps`. The later one wins.", _EXECUTION, _TOKENS
    )
    seq_len: PositiveInt = setting(32, "Tokens in a sequence. With `data.path`, 128.", _TOKENS)
    context: Count = setting(None, "A longer context for the model, by scaling its RoPE.", _TOKENS)
    global_batch: PositiveInt = setting(4, "Sequences in a step, or pairs of them under DPO.")
    micro_batch: Count = setting(
        None, "Sequences in a pass. Unset: up to 2,048 tokens.", _EXECUTION
    )
    lr: PositiveFloat = setting(1e-4, "The highest learning rate.")
    schedule: Literal["constant", "linear", "cosine", "wsd"] = setting(
        "constant", "How the rate decays."
    )
    warmup_steps: NonNegativeInt = setting(0, "The steps over which it rises.")
    decay_steps: Count = setting(
        None, "The last steps, over which it falls. Unset: a tenth.", _EXECUTION, Needs.WSD
    )
    min_lr: NonNegativeFloat = setting(0.0, "The rate one step after the last.", Needs.DECAY)
    optimizer: Literal["adamw", "muon"] = setting(
        "adamw", "`muon` takes the layers' matrices, and leaves the rest to AdamW.", _MEGATRON
    )
    adam_beta1: Fraction = setting(0.9, "AdamW's.")
    adam_beta2: Fraction = setting(0.999, "AdamW's.")
    adam_eps: PositiveFloat = setting(1e-8, "AdamW's.")
    weight_decay: NonNegativeFloat = setting(0.0, "Not on norms and biases.")
    clip_grad: NonNegativeFloat = setting(1.0, "The gradient's largest norm. 0 turns clipping off.")
    balancing_loss: NonNegativeFloat | None = setting(
        None, "The weight of the balancing loss. Unset: the model's own.", _TOKENS, Needs.EXPERTS
    )
    mtp_weight: NonNegativeFloat = setting(
        0.0, "Above 0, the multi-token-prediction layers learn too.", _TOKENS, Needs.PLAIN
    )
    seed: Annotated[NonNegativeInt, Field(lt=2**31)] = setting(
        1234, "The seed of all that is random."
    )
    precision: Literal["fp32", "bf16", "fp8"] = setting("fp32", "Master weights are always fp32.")
    fp8_recipe: Literal["tensorwise", "delayed", "blockwise", "mxfp8"] = setting(
        "tensorwise", "Transformer Engine's scaling.", Needs.FP8
    )
    layers: Literal["auto", "local", "te"] = setting(
        "auto", "`auto` is `te` wherever it can run.", _EXECUTION, Affects.VERIFICATION, _MEGATRON
    )
    compile: bool = setting(
        False, "Fuse kernels with `torch.compile`. The first step then takes longer.", _EXECUTION
    )
    trace_steps: Annotated[int, Field(ge=0, le=100)] = setting(
        0, "Record a profiler trace of so many steps, after the first two.", Affects.NOTHING
    )
    validate_every: Count = setting(
        None,
        "Steps between validations. Unset: before and after, or a tenth with the next two.",
        _EXECUTION,
        Needs.VALIDATION,
    )
    keep_best: bool = setting(
        False,
        "Keep and export the step with the lowest validation loss.",
        _EXECUTION,
        Needs.VALIDATION,
    )
    early_stop: Count = setting(
        None, "Stop after this many validations without a new best.", _EXECUTION, Needs.VALIDATION
    )
    validation_batches: Count = setting(
        None, "Batches in a validation. Unset: all.", _EXECUTION, Needs.VALIDATION
    )
    save_every: Count = setting(None, "Steps between saves. Unset: only at the end.", _EXECUTION)
    keep_last: Count = setting(None, "The checkpoints to keep. Unset: all.", _EXECUTION)
    background_save: bool = setting(False, "Write a copy while training goes on.", _EXECUTION)

    @property
    def adapts(self) -> bool:
        """Whether the model's weights stay frozen, and adapters are trained."""
        return self.recipe in ("lora", "dora")

    @property
    def sequences_per_row(self) -> int:
        """How many sequences a batch has for each that it counts."""
        return 2 if self.objective == "dpo" else 1

    @property
    def dtype(self) -> str:
        """The parameters' type. FP8 is how Transformer Engine multiplies bf16 parameters."""
        return "float32" if self.precision == "fp32" else "bfloat16"


class Lora(Section):
    """The adapters of the recipes `lora` and `dora`."""

    tags = (Affects.TRAINING, Needs.ADAPTERS)

    rank: PositiveInt = setting(8, "peft's `r`.")
    alpha: PositiveFloat = setting(16.0, "An adapter is scaled by `alpha` / `rank`.")
    dropout: Fraction = setting(0.0, "On an adapter's input. For `lora` alone.")
    targets: Names = setting(
        (), "transformers' names, such as `[q_proj, v_proj]`, `experts` or `all-linear`."
    )
    init: Path | None = setting(
        None,
        "A peft adapter to go on from. It gives `rank`, `alpha` and `targets`.",
        Affects.INPUTS,
    )
    save: Literal["merged", "adapter"] = setting("merged", "What a checkpoint holds.", _EXECUTION)


class Dpo(Section):
    """Direct preference optimization. The reference is the starting model."""

    tags = (Affects.TRAINING, Needs.DPO)
    beta: PositiveFloat = setting(0.1, "The higher, the closer it stays to the starting model.")


class Distill(Section):
    """Learning a teacher's distribution over the next token."""

    tags = (Affects.TRAINING, Needs.DISTILL)
    teacher: str | None = setting(
        None, "A model or a checkpoint with the same tokenizer.", Affects.INPUTS
    )
    temperature: PositiveFloat = setting(1.0, "Divides the logits of both.")
    weight: Annotated[float, Field(gt=0, le=1)] = setting(
        0.5, "The divergence's share of the loss. The rest is cross-entropy."
    )


class Eval(Section):
    """What the models before and after training are asked, in transformers."""

    tags = (Affects.EVALUATION, _TOKENS)
    answers: Annotated[int, Field(ge=0, le=100)] = setting(3, "Held-out prompts to answer.")
    answer_tokens: Annotated[int, Field(gt=0, le=8192)] = setting(48, "The longest answer.")
    tasks: Names = setting((), "lm-evaluation-harness's. The extra `eval` installs it.")
    task_path: Path | None = setting(None, "A folder with tasks of your own.", Needs.TASKS)
    limit: Count = setting(None, "Examples of each task. Unset: all.", Needs.TASKS)


class Columns(Section):
    """The user's names for the columns of rows. Those that are named decide a row's form."""

    tags = (Affects.INPUTS, _TOKENS, Needs.DATA)

    text: str | None = setting(None, "The column that holds a plain text.")
    messages: str | None = setting(None, "The one that holds a chat's messages.")
    prompt: str | None = setting(None, "The one that holds what the user says.")
    completion: str | None = setting(None, "The one that holds the answer to that.")
    chosen: str | None = setting(None, "The one that holds the better answer.", Needs.DPO)
    rejected: str | None = setting(None, "The one that holds the worse answer.", Needs.DPO)
    system: str | None = setting(None, "The one that holds a system message.")
    tools: str | None = setting(None, "The one that holds the tools that may be called.")
    images: str | None = setting(None, "The one that holds a chat's images.")


class Data(Section):
    """What to train on."""

    tags = (Affects.INPUTS,)

    path: Many[Path] = setting((), "Files, folders or `hf:ORG/NAME`. Unset: a short text.", _TOKENS)
    weights: tuple[PositiveFloat, ...] = setting(
        (), "Each path's share. Unset: all are shuffled together.", Affects.TRAINING, _TOKENS
    )
    validation: Many[Path] = setting((), "Sources for the validation loss.")
    validation_fraction: Fraction = setting(0.0, "The share of each path to hold out for it.")
    text_field: str = setting("text", "The same as `data.columns.text`.", _TOKENS, Needs.DATA)
    columns: Columns = Field(default_factory=Columns)
    chat_template: Path | None = setting(None, "A Jinja file, in place of the model's.", _TOKENS)
    template_arguments: dict[str, Any] = setting(
        {}, "Variables for the template, such as `enable_thinking`.", _TOKENS, Needs.DATA
    )
    may_drop: Many[Literal["messages", "tool_calls", "reasoning", "pairs"]] = setting(
        (),
        "What the template need not write, or pairs that teach nothing: warn, and do not refuse.",
        _TOKENS,
        Needs.DATA,
    )
    date: datetime.date | None = setting(
        None, "Today, for a template. Unset: the day on which the run began.", _TOKENS, Needs.DATA
    )
    image_root: Path | None = setting(
        None,
        "Where relative paths of images start. Unset: at their data file.",
        _TOKENS,
        Needs.DATA,
    )
    image_options: dict[str, Any] = setting(
        {}, "Settings of the image processor, such as `max_pixels`. The export has them.", _TOKENS
    )
    fetch_images: bool = setting(False, "Fetch images that are addresses.", _TOKENS, Needs.DATA)
    packing: bool = setting(True, "Put several samples in a sequence.", Affects.TRAINING, _TOKENS)
    dataset_param: DatasetParam = Field(default_factory=DatasetParam)
