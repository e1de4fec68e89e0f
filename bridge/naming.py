"""The names that one model's Hugging Face tensors have, from its family's rules."""

from collections.abc import Collection, Mapping, Sequence

from ..common.errors import InputError
from .architecture import Architecture
from .components import Component, multi_token_prediction
from .families.family import Family
from .families.rules import Part
from .megatron.weights import EMBEDDING, OUTPUT, Weight


class Naming:
    """Turns a family's rules into the full names that one model's files use."""

    def __init__(
        self,
        family: Family,
        model: Architecture,
        names: Collection[str],
        fused: Mapping[str, Sequence[int]],
        *,
        loaded: bool,
    ) -> None:
        self._family, self._model, self._names, self._loaded = family, model, names, loaded
        self._fused = fused
        bases = [base for base in (family.base, family.loaded_base) if base]
        present = (base for base in bases if any(name.startswith(base) for name in names))
        # The files of a model without its head have none.
        self._base = next(present, "") if names else bases[-1 if loaded else 0]

    def parts(self, weight: Weight) -> list[Part]:
        """Return the parts of the form that the model's tensors have, or else of the usual one."""
        forms = self._forms(weight)[:: -1 if self._loaded else 1]
        if weight.name == EMBEDDING and self._model.share_embeddings_and_output_weights:
            # Of two tied tensors, some writers keep the head.
            forms += self._forms(Weight(OUTPUT, None, weight.shape, OUTPUT))
        return max(forms, key=self._presence)

    def prediction_copies(self, depth: int, moved: Collection[str]) -> dict[str, str]:
        """Name the copies of the embedding and the head that a prediction layer holds."""
        assert self._family.prediction
        prefix, embedding = self._prediction_prefix(depth), next(iter(moved))
        originals = (embedding, self.head() if self.head() in moved else embedding)
        copies = zip(self._family.prediction.copies, originals, strict=False)
        return {prefix + name: original for name, original in copies}

    def head(self) -> str:
        """Return the name of the output layer's weight."""
        return max(self._forms(Weight(OUTPUT, None, (1, 1), OUTPUT)), key=self._presence)[0].name

    def components(self, extra_layers: int) -> list[Component]:
        """List the parts of the language model that Megatron's has no place for."""
        numbers = range(self._model.num_layers, self._model.num_layers + extra_layers)
        buffers = [Component("carried", why, [glob]) for glob, why in self._family.carried.items()]
        return [multi_token_prediction(map(self._prefix, numbers)), *buffers]

    def _prefix(self, layer: int) -> str:
        return self._based(self._family.layer_prefix.format(layer=layer))

    def _prediction_prefix(self, depth: int) -> str:
        assert self._family.prediction
        layer = self._model.num_layers + depth
        return self._based(self._family.prediction.prefix.format(depth=depth, layer=layer))

    def _based(self, name: str) -> str:
        base = self._family.base
        return self._base + name.removeprefix(base) if name.startswith(base) else name

    def _presence(self, parts: list[Part]) -> tuple[bool, bool]:
        """Tell whether the tensors have this form's names, and then whether its shapes."""
        is_named = any(p.name.replace("{expert}", e) in self._names for p in parts for e in "01")
        shape = self._fused.get(parts[0].name.rpartition(".")[2], ())
        return is_named, tuple(shape[1:]) == parts[0].shape

    def _forms(self, weight: Weight) -> list[list[Part]]:
        family, model = self._family, self._model
        rules, prefix = family.tensors, ""
        if weight.layer is not None:
            rules, model = family.layer, model.in_layer(weight.layer)
            prefix = family.layer_prefix.format(layer=weight.layer)
        elif weight.depth is not None and family.prediction:
            is_own = weight.name in family.prediction.tensors
            rules = family.prediction.tensors if is_own else family.layer
            prefix = (is_own and family.prediction.own_prefix) or self._prediction_prefix(
                weight.depth
            )
        module, _, leaf = weight.name.rpartition(".")
        forms = rules.get(weight.name) or rules.get(f"{module}.*")
        if forms is None:
            raise InputError(
                f"the family {self._family.model_type} has no rule for {weight.name}",
                "Add one to the family's `layer` or `tensors`.",
            )
        return [
            [
                part._replace(name=self._based(prefix + part.name).replace("*", leaf))
                for part in rule.parts(weight.shape, model)
            ]
            for rule in (forms if isinstance(forms, tuple) else (forms,))
        ]
