"""Any causal language model of transformers, as a model that the backend can train."""

# transformers is loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from ....bridge.formats.files import read_json
from ....bridge.hf import hub
from ....bridge.hf.context import lengthened
from ....bridge.tensors import Array
from ....bridge.vision.families import VISION_FAMILIES
from ....bridge.vision.family import VisionFamily
from ....bridge.vision.plan import component_of
from ....common.errors import listed
from ....profiles.settings import Profile
from ....profiles.training import Train
from ...data.vocabulary import transformers_config
from ...faults import ModelFault, blaming
from ...objectives.base import TokenLosses
from ...objectives.distillation import Teacher, distilled
from ...objectives.head import Targets, cross_entropy
from ...plugins.contracts import Wrapper
from ..freezing import frozen_names
from .attention import PACKED, packing, use_packed_attention
from .heads import has_plain_head, head_of, hidden_states
from .own_rows import OwnRows
from .prediction import Predictor, tensors_beside
from .rows import Rows

_REMEDY = "Check that config.json and the weights belong together, and are complete."


class CausalLM(Wrapper):
    """Takes packs of samples, with labels that are shifted already."""

    def __init__(self, model: Any, balancing_loss: float | None = None) -> None:
        super().__init__(model)
        self._vision = vision_of(model)
        # A tower stays in the root's unit, which every rank gathers whether it has images or not.
        text = model.get_decoder() if self._vision else model
        within = {type(module).__name__ for module in text.modules()}
        self.blocks = tuple(name for name in model._no_split_modules or () if name in within)
        own = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)
        self._balancing: float = own if balancing_loss is None else balancing_loss
        if balancing_loss and not hasattr(model.config.get_text_config(), "output_router_logits"):
            raise _no_balancing()
        self._must_balance = bool(balancing_loss)
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            # transformers 5.17 picks torch's fused attention, which leaves the cap out in silence.
            model.set_attn_implementation("eager")
        self._takes_packs = _keeps_samples_apart(model)
        self.teaches = self._has_plain_head = self._compiles = False
        #: The arguments of peft's config, once it has adapters.
        self.adapter_config: dict[str, Any] = {}
        self.predictors = nn.ModuleList()

    @classmethod
    def from_pretrained(
        cls,
        path: Path,
        *,
        text_only: bool = False,
        context: int | None = None,
        own: OwnRows | None = None,
        **extra: Any,
    ) -> Self:
        """Load a folder, which must hold every weight. With `own`, only those rows are read."""
        with (
            blaming(ModelFault, f"loading {path} with transformers", _REMEDY),
            own.loading() if own else nullcontext(),
        ):
            config = _config(path, context)
            model, found = auto_class(config, text_only=text_only).from_pretrained(
                path,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
                **({"config": config} if context else {}),
            )
        if missing := sorted(found["missing_keys"]):
            raise ModelFault(listed(f"{path} lacks weights", missing), _REMEDY)
        if own:
            own.take(model)
        return cls(model, **extra)

    @classmethod
    def _from_config(
        cls, path: Path, *, text_only: bool = False, context: int | None = None, **extra: Any
    ) -> Self:
        kind = auto_class(config := _config(path, context), text_only=text_only)
        return cls(kind.from_config(config, dtype=torch.float32), **extra)

    def freeze(self, train: Train, *, has_images: bool) -> None:
        """Freeze what `train.freeze` names, and a tower that gets no image."""
        frozen = frozen_names(components_of(self.model), train, has_images=has_images)
        for name in frozen:
            self.model.get_parameter(name).requires_grad_(False)

    @torch.no_grad()
    def add_tokens(self, added: list[int], size: int) -> None:
        """Make room for new tokens, and start each as the mean of those that the model knew."""
        model: Any = self.model
        known = [n for n in range(model.get_input_embeddings().num_embeddings) if n not in added]
        model.resize_token_embeddings(size, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight[added] = table.weight[known].mean(dim=0)

    def add_predictors(self, folder: Path, depths: int) -> None:
        """Load so many multi-token-prediction layers from a model's files."""
        config = self.model.config.get_text_config()
        tensors = tensors_beside(folder, config.num_hidden_layers) if depths else {}
        self.predictors.extend(Predictor(config, tensors, depth) for depth in range(depths))

    def add_adapters(self, profile: Profile, tokens: Sequence[int] = ()) -> None:
        """Freeze the model, and give it adapters to train, also for these tokens' embeddings."""
        from .lora import with_adapters

        self.model, self.adapter_config = with_adapters(self.model, profile, tokens)

    def speed_up(self, train: Train, *, has_images: bool) -> list[str]:
        """Take our attention and cross-entropy where they give the same. Name what stays slow."""
        self._compiles, self._has_plain_head = train.compile, has_plain_head(self.model)
        slow = [] if self._has_plain_head else ["makes all its logits at once"]
        if not self._takes_packs:
            return [*slow, "gets a padded row for each sample"]
        if has_images or not use_packed_attention(self.model):
            return [*slow, "keeps its own attention, with a dense mask for packs"]
        for predictor in self.predictors:
            cast("Predictor", predictor).body.set_attn_implementation(PACKED)
        return slow

    def forward(
        self,
        inputs: Tensor,
        labels: Tensor,
        positions: Tensor,
        images: Mapping[str, Tensor] | None = None,
        teacher: Teacher | None = None,
        ahead: Tensor | None = None,
        samples: Array | None = None,
        targets: Sequence[Targets] = (),
        summed: bool = False,
    ) -> TokenLosses:
        """Return the loss of each label. Once it `teaches`, those are its last hidden states.

        Args:
            inputs: `[batch, sequence]`, like the next two.
            labels: The token after each.
            positions: Each token's place in its sample.
            images: What the processor makes of those alone.
            teacher: Also return the divergences from it.
            ahead: The inputs and labels of the `predictors`.
            samples: Numbers that tell the samples apart, so that the host need not wait for them.
            targets: The labels that count, for each depth. Without them, it makes all logits.
            summed: The losses' sum will do.
        """
        options: dict[str, Any] = {"output_router_logits": True} if self._balancing else {}
        samples = (positions == 0).cumsum(dim=1).cpu().numpy() if samples is None else samples
        rows = Rows(samples, inputs.device, packed=self._takes_packs and not images)
        inputs = rows.spread(inputs)
        if rows.packed:
            options["position_ids"] = positions
        if images:
            options |= _beside(inputs, images, self.model)
        # peft wraps an output layer whose rows it trains.
        is_linear = type(self.model.get_output_embeddings()) is nn.Linear
        in_chunks = bool(targets) and self._has_plain_head and is_linear
        needs_hidden = in_chunks or teacher or self.teaches or self.predictors
        with packing(samples) if rows.packed else nullcontext():
            with hidden_states(self.model) if needs_hidden else nullcontext([]) as states:
                result = self.model(input_ids=inputs, use_cache=False, **options)
            for predictor, (tokens, _) in zip(self.predictors, () if ahead is None else ahead):  # noqa: B905
                embedded = self.model.get_input_embeddings()(rows.spread(tokens))
                states.append(predictor(states[-1], embedded, options.get("position_ids")))
        # Llama 4's config has the weight of a loss that its model does not compute.
        unweighted = getattr(result, "aux_loss", None) if self._balancing else None
        if self._must_balance and unweighted is None:
            raise _no_balancing()
        balancing = None if unweighted is None else self._balancing * unweighted
        if not states:
            return TokenLosses(_losses(rows.packs(result.logits), labels), balancing)

        head, states = head_of(self.model), [*map(rows.packs, states)]
        if self.teaches:
            return TokenLosses(states[0].flatten(end_dim=1).clone())
        if teacher:
            losses, divergences = distilled(states[0].flatten(end_dim=1), head, teacher, labels)
            return TokenLosses(losses, balancing, divergences)
        if in_chunks:
            of_depth = partial(cross_entropy, head=head, summed=summed, compiled=self._compiles)
            first, *further = (of_depth(s, targets=t) for s, t in zip(states, targets, strict=True))
        else:
            all_labels = [labels] if ahead is None else [labels, *ahead[:, 1]]
            first, *further = map(_losses, map(head.logits, states), all_labels)
        return TokenLosses(first, balancing, further=torch.stack(further) if further else None)


def _losses(logits: Tensor, labels: Tensor) -> Tensor:
    flat = logits.flatten(end_dim=1).float()
    # FSDP2 warns of an output that is a view.
    return (
        functional.cross_entropy(flat, labels.flatten(), reduction="none").view_as(labels).clone()
    )


def _no_balancing() -> ModelFault:
    return ModelFault("transformers gives this model no balancing loss", "Leave it out.")


def _config(folder: Path, context: int | None = None) -> Any:
    if context:
        return transformers_config(lengthened(read_json(folder / hub.CONFIG), context))
    return cast("Any", transformers.AutoConfig).from_pretrained(folder, trust_remote_code=False)


def hollow_model(folder: Path, *, text_only: bool = False) -> Any:
    """Build a folder's model without its weights."""
    with blaming(ModelFault, f"building {folder} with transformers", _REMEDY), torch.device("meta"):
        return auto_class(config := _config(folder), text_only=text_only).from_config(config)


def auto_class(config: Any, *, text_only: bool) -> Any:
    """Return what builds a config's model: with its tower, if it has one of a known family."""
    is_causal = text_only and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.model_type in VISION_FAMILIES and not is_causal:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def vision_of(model: Any) -> VisionFamily | None:
    """Return the vision family of a model of transformers, if it has one."""
    return VISION_FAMILIES.get(model.config.model_type)


def components_of(model: Any) -> dict[str, str]:
    """Name a model's weights, each with its component."""
    vision, names = vision_of(model), [name for name, _ in model.named_parameters()]
    return {name: component_of(vision, name) if vision else "language" for name in names}


def _beside(inputs: Tensor, images: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Return the images' arguments. Those with a value for each token get it by the token's id."""
    own, arguments = images["input_ids"], dict[str, Tensor]()
    config, dtype = model.config, model.get_input_embeddings().weight.dtype
    for name, value in images.items():
        if name.endswith("token_type_ids"):
            marked = own[value > 0]
            if name.startswith("moe_"):  # These are the chat template's to write.
                ends = [config.image_start_token_id, config.image_end_token_id]
                marked = torch.cat([marked, marked.new_tensor(ends)])
            arguments[name] = torch.isin(inputs, marked).to(value.dtype)
        elif name not in ("input_ids", "attention_mask"):
            arguments[name] = value.to(dtype) if value.is_floating_point() else value
    return arguments


@torch.no_grad()
def _keeps_samples_apart(model: Any) -> bool:
    """Try whether positions that start again hide the sample before. In an RNN they do not."""
    config = model.config.get_text_config()
    # These count from the start of the row, which a few tokens would not show.
    if any(getattr(config, key, 0) for key in ("attention_chunk_size", "attn_temperature_tuning")):
        return False
    tokens, positions = torch.arange(3, 11)[None], torch.arange(4).repeat(1, 2)
    model.eval()
    try:
        packed = model(input_ids=tokens, position_ids=positions, use_cache=False).logits[:, 4:]
        alone = model(input_ids=tokens[:, 4:], use_cache=False).logits
    except (TypeError, ValueError, RuntimeError):  # One row for each sample is always right.
        return False
    return bool((packed - alone).abs().max() <= 1e-5 * alone.abs().max())


@torch.no_grad()
def check_causal(model: Any) -> None:
    """Refuse a model whose tokens see later ones. It would read its labels, and the padding."""
    tokens, was_training = torch.tensor([[3, 4, 5, 6], [3, 4, 7, 8]]), model.training
    try:
        one, other = model.eval()(input_ids=tokens, use_cache=False).logits[:, :2]
    except RuntimeError:  # Some kernels take no tensor of the host's.
        return
    finally:
        model.train(was_training)
    if (one - other).abs().max() > 1e-4 * one.abs().max():
        raise ModelFault(
            f"this {model.config.model_type} is not causal: its tokens see later ones",
            "If its config.json has is_decoder, set that to true. Else train it with its own loss: "
            "see docs/porting.md.",
        )
