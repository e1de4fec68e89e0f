"""Train the embeddings of added tokens beside adapters, as peft's `trainable_token_indices` do."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from ....bridge.megatron.weights import EMBEDDING, OUTPUT
from ..adapters import ROWS


class TokenAdapter(nn.Module):
    """Takes some rows out of a frozen table. Each tensor-parallel rank uses those that it held.

    Args:
        table: This rank's part of the embedding or the head.
        name: What transformers calls its module.
        tokens: The rows.
    """

    def __init__(self, table: Any, name: str, tokens: Sequence[int]) -> None:
        super().__init__()
        self._holder, self._name = (table,), name
        ids = torch.tensor(tokens, device=table.device)
        places = ids - parallel_state.get_tensor_model_parallel_rank() * len(table)
        self._own = ((places >= 0) & (places < len(table))).nonzero().flatten()
        self._ids, self._places = ids[self._own], places[self._own]
        rows = table.new_zeros(len(ids), table.shape[1])
        rows[self._own], table[self._places] = table[self._places], 0
        group: Any = parallel_state.get_tensor_model_parallel_group()
        dist.all_reduce(rows, group=group)
        self.rows = nn.Parameter(rows)
        #: Whether the first and the last stage both have it, and whether this is the last's.
        self.is_shared = getattr(table, "shared_embedding", False)
        self.is_copy = getattr(table, "shared", False)
        vars(self.rows).update(
            sum_gradients_across_tp_domain=True,
            is_embedding_or_output_parameter=True,
            shared=self.is_copy,
        )

    def embed(self, module: Any, inputs: tuple[Tensor], output: Tensor) -> Any:
        """Add its rows to the word embedding's output."""
        added = (inputs[0][..., None] == self._ids).to(output.dtype) @ self.rows[self._own]
        if module.reduce_scatter_embeddings:
            scatter: Any = tensor_parallel.reduce_scatter_to_sequence_parallel_region
            return output + scatter(added.transpose(0, 1).contiguous())
        return output + tensor_parallel.reduce_from_tensor_model_parallel_region(added)

    def with_rows(self, table: Tensor) -> Tensor:
        """Return a copy of the table that has its rows again."""
        return table.index_copy(0, self._places, self.rows[self._own])

    def finish_gradient(self) -> None:
        """Add the other stage's gradient, if the table is tied to one there."""
        if self.is_shared:
            group: Any = parallel_state.get_embedding_group()
            dist.all_reduce(vars(self.rows)["main_grad"], group=group)

    def merges(self) -> Iterator[tuple[Tensor, Callable[[], Tensor]]]:
        """Yield the frozen table, with what puts the rows back."""
        (table,) = self._holder
        yield table, lambda: self.with_rows(table).detach()

    def by_peft_name(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the parameter."""
        yield f"{self._name}.{ROWS}", self.rows


def adapt_tokens(
    chunk: Any, tables: Mapping[str, str], tokens: Sequence[int]
) -> list[TokenAdapter]:
    """Adapt those of the tables, which are given by their keys, that a frozen chunk holds."""
    found: list[TokenAdapter] = []
    if chunk.pre_process:
        words = chunk.embedding.word_embeddings
        found.append(TokenAdapter(words.weight, tables[EMBEDDING], tokens))
        words.register_forward_hook(found[-1].embed)
    if chunk.post_process:
        if (head := chunk.output_layer.weight) is not None:
            found.append(TokenAdapter(head, tables.get(OUTPUT, tables[EMBEDDING]), tokens))
        chunk.output_layer.with_adapted_rows = found[-1].with_rows
    return found
