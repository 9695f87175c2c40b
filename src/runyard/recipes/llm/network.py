"""Runs a `transformers` model on token sequences, packed where that is right, and scores chosen positions.

N tokens in the pass, K scored positions, D width.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runyard.base.console import notice
from runyard.nn.loss import linear_cross_entropy
from runyard.recipes.llm.attention import IMPLEMENTATION, TreeAttention
from runyard.recipes.llm.balance import asks_for_balance, balance_losses
from runyard.recipes.llm.dropout import Dropout, context_hashes
from runyard.recipes.llm.lora import narrow_frozen
from runyard.recipes.llm.losses import token_losses
from runyard.recipes.llm.tree import Ids, pack
from runyard.train.memory import is_out_of_memory

_PROBE_LENGTH = 12
_PROBE_SHARED = 4


class Network(nn.Module):
    """The model stays in eval mode: its own dropout would depend on how a batch is cut into passes."""

    def __init__(self, model: Any, dropout: Dropout | None, context: int, *, packing: bool) -> None:
        super().__init__()
        self.model: Any = model.eval()
        self.dropout, self.context = dropout, context
        self.packs, self.balances_experts = packing, asks_for_balance(model)
        self.will_narrow = False  # at the first training pass, since widening would slow a chat down
        self.limit = limit_of(model.config)
        self._own_attention = model.config._attn_implementation
        self._has_plain_head: bool | None = None  # known after the first pass

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @contextlib.contextmanager
    def plain(self) -> Iterator[Any]:
        """The model as `transformers` runs it, for generating."""
        before = self.model.config._attn_implementation
        self.model.config._attn_implementation = self._own_attention
        if self.dropout:
            self.dropout.stop()
        try:
            yield self.model
        finally:
            self.model.config._attn_implementation = before

    def losses(
        self,
        sequences: Sequence[Ids],
        targets: Sequence[Ids],
        seed: int | None,
        *,
        summed: bool = False,
        balance: list[Tensor] | None = None,
    ) -> Tensor:
        """Each sequence's summed cross-entropy at the positions `targets`, or with `summed` their total.

        `seed` is that of the adapters' dropout, or None for none. `balance` collects each sequence's
        load-balancing loss.
        """
        if self._has_plain_head is None:
            self._examine()
        if self.will_narrow and torch.is_grad_enabled():
            self.will_narrow = False
            if self.device.type == "cpu":
                narrow_frozen(self.model)
        contexts = [sequence[: places[-1]] for sequence, places in zip(sequences, targets, strict=True)]
        if not self.packs and len(contexts) > 1 and depends_on_length(self.model.config, self.context):
            alone = [
                self.losses([ids], [places], seed, balance=balance)
                for ids, places in zip(sequences, targets, strict=True)
            ]
            return torch.cat(alone).sum() if summed else torch.cat(alone)
        inputs, paths = self._packed(contexts) if self.packs else self._padded(contexts)
        self._begin_dropout(contexts, paths, inputs["input_ids"].numel(), seed)
        rows = np.concatenate([path[places - 1] for path, places in zip(paths, targets, strict=True)])
        wanted = np.concatenate([ids[places] for ids, places in zip(sequences, targets, strict=True)])
        head = self.model.get_output_embeddings()
        is_fused = summed and self._has_plain_head
        if not is_fused:  # the two answers of a pair often begin alike too
            (rows, wanted), repeats = np.unique([rows, wanted], axis=1, return_inverse=True)
        states, output = self._run(inputs, rows, with_logits=not self._has_plain_head)
        if balance is not None:
            balance.append(balance_losses(self.model, output.router_logits, list(map(self._tensor, paths))))
        if is_fused:
            return linear_cross_entropy(states, head.weight, self._tensor(wanted), _bias_of(head))
        if self._has_plain_head:
            losses = token_losses(states, head.weight, _bias_of(head), self._tensor(wanted))
        else:
            losses = F.cross_entropy(output.logits[0].float(), self._tensor(wanted), reduction="none")
        parts = losses.index_select(0, self._tensor(repeats.ravel())).split(list(map(len, targets)))
        totals = torch.stack([part.sum() for part in parts])
        return totals.sum() if summed else totals

    def _packed(self, sequences: Sequence[Ids]) -> tuple[dict[str, Any], list[Ids]]:
        """The model's inputs, and the place of each sequence's tokens among its N."""
        tree = pack(sequences)
        inputs = {
            "input_ids": self._tensor(tree.tokens)[None],
            "position_ids": self._tensor(tree.positions)[None],
            "tree_attention": TreeAttention(tree, self.device),
        }
        return inputs, tree.paths

    def _padded(self, sequences: Sequence[Ids]) -> tuple[dict[str, Any], list[Ids]]:
        """Padding follows each sequence, where a causal model cannot see it."""
        longest = max(map(len, sequences))
        ids = np.stack([np.pad(sequence, (0, longest - len(sequence)), "edge") for sequence in sequences])
        paths = [row * longest + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
        return {"input_ids": self._tensor(ids)}, paths

    def _begin_dropout(self, sequences: Sequence[Ids], paths: list[Ids], size: int, seed: int | None) -> None:
        if self.dropout is None:
            return
        if seed is None:
            self.dropout.stop()
            return
        hashes = np.zeros(size, np.uint64)
        for sequence, path in zip(sequences, paths, strict=True):
            hashes[path] = context_hashes(sequence)
        self.dropout.begin(hashes, seed, self.device)

    def _run(self, inputs: dict[str, Any], rows: Ids, *, with_logits: bool) -> tuple[Tensor, Any]:
        """What the output layer gets at these rows, (K, D), and the output, if wanted with logits there."""
        states = []

        def select(_head: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            states.append(arguments[0].flatten(0, -2).index_select(0, self._tensor(rows)))
            return states[0][None] if with_logits else states[0][None, :0]

        with self.model.get_output_embeddings().register_forward_pre_hook(select):
            output = self.model(**inputs, use_cache=False)
        return states[0], output

    def _tensor(self, values: Ids) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)

    # What an architecture allows. It is tried in the first pass, where a sharded model can run too.

    @torch.no_grad()
    def _examine(self) -> None:
        config = self.model.config.get_text_config()
        sequences = np.random.default_rng(0).integers(config.vocab_size, size=(3, _PROBE_LENGTH))
        sequences[1, :_PROBE_SHARED] = sequences[0, :_PROBE_SHARED]
        head = self.model.get_output_embeddings()
        marked = []

        def mark(_head: nn.Module, _arguments: Any, logits: Tensor) -> Tensor:
            """Values that any capping or scaling of the logits would change."""
            marked.append(torch.linspace(-99, 99, logits.shape[-1], device=logits.device).to(logits.dtype))
            return marked[0].expand_as(logits).clone()

        with self.plain(), head.register_forward_hook(mark):
            inputs, paths = self._padded(list(sequences))
            alone, output = self._run(inputs, np.concatenate(paths), with_logits=True)
        is_linear = type(head) is nn.Linear or type(head).__name__ == "TrainableTokensWrapper"
        self._has_plain_head = is_linear and torch.equal(output.logits[0, 0].float(), marked[0].float())
        if self.packs and (obstacle := self._obstacle_to_packing(list(sequences), alone)):
            notice(f"Conversations are padded, not packed, for this model: {obstacle}.")
            self.packs = False
        self.model.config._attn_implementation = IMPLEMENTATION if self.packs else self._own_attention

    def _obstacle_to_packing(self, sequences: list[Ids], alone: Tensor) -> str | None:
        config = self.model.config.get_text_config()
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None)
        if not self.model.is_backend_compatible():
            return "its attention cannot be replaced"
        if others := set(kinds or ()) - {"full_attention", "sliding_attention"}:
            return f"it has layers of the kind {min(others)}"
        if any(isinstance(module, nn.Conv1d) for module in self.model.modules()):
            return "it has convolutions along the sequence"
        if depends_on_length(config, self.context):
            return "its rotary positions change with the length of the input"
        self.model.config._attn_implementation = IMPLEMENTATION
        inputs, paths = self._packed(sequences)
        try:
            packed, _ = self._run(inputs, np.concatenate(paths), with_logits=False)
        except Exception as error:  # the model's own code, on inputs that it may not expect
            if is_out_of_memory(error):
                raise
            return f"it fails on packed input with a {type(error).__name__}"
        attention = inputs["tree_attention"]
        if attention.ignored:
            return f"its attention has its own {min(attention.ignored)}"
        kinds = kinds or ["sliding_attention"] * config.num_hidden_layers
        expected = [window if kind == "sliding_attention" else None for kind in kinds]
        if [self._reach(each) for each in attention.windows] != [self._reach(each) for each in expected]:
            return "its layers do not all pass on their attention and its window"
        is_exact = packed.dtype == torch.float32 and not torch.is_autocast_enabled(packed.device.type)
        error_size = (packed - alone).float().norm() / alone.float().norm()
        return (
            None
            if error_size < (1e-4 if is_exact else 0.1)
            else "a test batch gave different results when it was packed"
        )

    def _reach(self, window: int | None) -> int:
        return min(window or self.context, self.context)


def limit_of(config: Any) -> int:
    """The most tokens that the model takes."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def depends_on_length(config: Any, context: int) -> bool:
    """Whether a token's rotation can depend on the longest sequence in its pass."""
    config = config.get_text_config()
    rotary = getattr(config, "rope_parameters", None) or {}
    for each in (rotary, *(value for value in rotary.values() if isinstance(value, dict))):
        if each.get("rope_type") == "longrope" and context > each["original_max_position_embeddings"]:
            return True
    return False


def _bias_of(head: Any) -> Tensor | None:
    return head.bias if type(head) is nn.Linear else head.token_adapter.base_layer.bias
