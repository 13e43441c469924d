"""A stock transformers model, cut in two at its output head so that logits are made only where needed."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.images import Image
from arctic_core.api.samples import Ints
from arctic_core.engine.devices import pick_dtype, to_device
from arctic_core.engine.loading import lora, pretrained, scalar_head
from arctic_core.engine.loading.text_part import other_towers, output_head, text_decoder
from arctic_core.engine.model import onednn
from arctic_core.engine.model.attention import AttentionPlan, use_attention_plan
from arctic_core.engine.model.long_prefix import PrefixAttention, PrefixKV
from arctic_core.engine.model.packed_linear import PackedLinears
from arctic_core.engine.model.packing import PrefixTree, num_unique_tokens, padded_batches, shared_batches
from arctic_core.engine.model.precision import names_to_round
from arctic_core.engine.model.tree_attention import TreeAttention
from arctic_core.engine.model.vision import Vision
from arctic_core.errors import ModelError

# A CPU is no faster on more tokens than this at once, and activations grow with them.
ENOUGH_CPU_TOKENS = 512

TreeAttentionKind = Callable[[PrefixTree, torch.device, Sequence[int]], AttentionPlan]


class _ReachedHeadError(Exception):
    """Ends a forward pass at the output head, carrying the head's input."""


def _stop_at_head(hidden: Tensor) -> Tensor:
    raise _ReachedHeadError(hidden)


class CausalLM:
    """`probe.choose_paths` sets the last attributes; their defaults are right for any model."""

    def __init__(
        self,
        config: ArcticRLClientConfig,
        device: torch.device,
        *,
        fp32_weights: bool,
        deferred: bool = False,
    ) -> None:
        """`fp32_weights` is for training. A `deferred` model is read, and moved, only once it is divided."""
        self.config, self.device = config, device
        self.dtype = pick_dtype(config, device)
        # Under LoRA only the adapter is trained, and that is in fp32.
        weight_dtype = torch.float32 if fp32_weights and not config.lora else self.dtype
        loader = pretrained if config.head == "lm" else scalar_head
        self.module = loader.load_module(config, weight_dtype, deferred=deferred)
        self.source = pretrained.find_source(config)
        self.adapter = config.lora and lora.add_adapter(
            self.module, config, config.lora, for_training=fp32_weights
        )
        for tower in other_towers(self.module) if config.images and config.freeze_vision_tower else ():
            tower.requires_grad_(False)
        self._trained_names = {
            name for name, weight in self.module.named_parameters() if weight.requires_grad
        }
        self.rounded_names: set[str] = set()
        """The fp32 tensors that a pass sees in `dtype`."""
        if not fp32_weights:
            self.module.requires_grad_(False)
        elif self.dtype != torch.float32:
            self.rounded_names = (
                self._trained_names if config.lora else names_to_round(self.module, self.dtype)
            )
        if not deferred:
            self.module.to(device)
        if device.type == "cpu" and self.dtype == torch.float32 and onednn.is_faster():
            onednn.use_onednn(self.module)
        self.architecture = self.module.config.get_text_config()
        self.vocab_size = int(self.architecture.vocab_size)
        self.max_seq_len = pretrained.max_seq_len(config, self.architecture)
        switch = pretrained.rope_switch_length(self.architecture)
        self.rope_switch = switch if switch and switch < self.max_seq_len else None
        self.takes_positions = "position_ids" in inspect.signature(self.module.forward).parameters
        if config.images and not hasattr(self.module.base_model, "get_image_features"):
            raise ModelError(
                f"model_name={config.model_name!r} loads as {type(self.module).__name__}, which takes no "
                "images. Use another model, or set images=False for this one."
            )
        self.vision = Vision(self.module, device, self.dtype) if config.images else None

        self.shares_prompts = False
        self.computes_prefix_apart = False
        self.tree_attention: TreeAttentionKind = TreeAttention
        self.logits_path: Literal["direct", "replayed", "full_forward"] = "full_forward"
        self.cache_argument: str | None = None
        self.cache_bytes_per_token = 0
        self.decodes_padded = False
        self.packed_linears = PackedLinears([])
        self._decoder_output: list[Any] = []

    @cached_property
    def live_tensors(self) -> dict[str, Tensor]:
        """First read once the model is divided, after which its tensors stay the same objects."""
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            if self.adapter is None or name in self._trained_names:
                unique.setdefault(id(tensor), (name, tensor))
        return dict(unique.values())

    def tensors(self) -> dict[str, Tensor]:
        """The weights and saved buffers by name, or the adapter's. A tied tensor is under its first name."""
        return {name: tensor.detach() for name, tensor in self.live_tensors.items()}

    def on_device(self, array: Any) -> Tensor:
        return to_device(array, self.device)

    def hold(self, images: Iterable[Image]) -> list[Image]:
        """Rows may have these images' keys for as long as the caller keeps the result."""
        return self.vision.hold(images) if self.vision else []

    @contextmanager
    def holding(self, images: Iterable[Image]) -> Iterator[None]:
        held = self.hold(images)
        yield
        held.clear()

    def forget_images(self) -> None:
        if self.vision:
            self.vision.encoder.forget()

    def micro_batches(
        self, rows: Sequence[Ints], full_lengths: Sequence[int], num_known: Sequence[int] = ()
    ) -> Iterator[list[int]]:
        limit = self.config.max_tokens_per_micro_batch
        enough = min(limit, ENOUGH_CPU_TOKENS) if self.device.type == "cpu" else limit
        if self.shares_prompts:
            return shared_batches(rows, limit, enough, num_known)
        return padded_batches(rows, enough, [self.past_rope_switch(length) for length in full_lengths])

    def num_tokens(self, rows: Sequence[Ints]) -> int:
        """How many tokens `hidden_states` computes for these rows."""
        return num_unique_tokens(rows) if self.shares_prompts else len(rows) * max(map(len, rows))

    def past_rope_switch(self, length: int) -> bool:
        return self.rope_switch is not None and length > self.rope_switch

    def hidden_states(
        self, rows: Sequence[Ints], past: PrefixKV | None = None, record: PrefixKV | None = None
    ) -> tuple[Tensor, list[Ints]]:
        """The head's input as [tokens, width], and where in it each row's tokens are.

        The tokens that `past` has are left out, and `record` is filled for a later pass.
        """
        if self.shares_prompts:
            tree, start = PrefixTree.of(rows), past.length if past else 0
            plan = self.attention_plan(tree, [start, *tree.bounds[1:-1]])
            plan = PrefixAttention(plan, past, record) if past or record else plan
            hidden = self.packed_hidden_states(tree.token_ids[start:], self.positions(tree)[:, start:], plan)
            return hidden, [path - start for path in tree.paths] if start else tree.paths
        inputs = self.padded_inputs(rows)
        width = inputs["input_ids"].shape[1]
        paths = [index * width + np.arange(len(row)) for index, row in enumerate(rows)]
        if self.vision and any(row.min() < 0 for row in rows):
            padded = np.array([np.pad(row, (0, width - len(row))) for row in rows])
            run = partial(
                self.run_with_images, padded, np.stack(self.vision.stacked_positions(list(padded)), 1)
            )
            return self._until_head(lambda: run(attention_mask=inputs["attention_mask"])), paths
        return self._until_head(lambda: self.run(**inputs)), paths

    def attention_plan(self, tree: PrefixTree, starts: Sequence[int]) -> AttentionPlan:
        if self.vision and self.vision.is_bidirectional and tree.token_ids.min() < 0:
            return TreeAttention(tree, self.device, starts, self.vision.token_ids(tree.token_ids)[1])
        return self.tree_attention(tree, self.device, starts)

    def positions(self, tree: PrefixTree) -> Ints:
        """[axes, tokens], as the model's position encoding takes them."""
        if not self.vision or tree.token_ids.min() >= 0:
            return tree.positions[None]
        by_row = self.vision.stacked_positions([tree.token_ids[path] for path in tree.paths])
        pairs = zip(by_row, np.diff(tree.bounds), strict=True)
        return np.concatenate([own[:, own.shape[1] - num_added :] for own, num_added in pairs], 1)

    def packed_hidden_states(self, token_ids: Ints, positions: Ints, plan: AttentionPlan) -> Tensor:
        if token_ids.min(initial=0) >= 0:
            return self._until_head(lambda: self.run_packed(token_ids, positions[0], plan))
        run = partial(self.run_with_images, token_ids[None], positions[:, None])
        with use_attention_plan(plan):
            return self._until_head(lambda: run(attention_mask=self.on_device(np.ones_like(token_ids))[None]))

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 logits for some of the rows that `hidden_states` gave."""
        if self.logits_path == "direct":
            hidden = output_head(self.module)(hidden)
        elif self.logits_path == "replayed":
            # The model caps or scales its logits. A pass that skips its layers lets its own code do that.
            with self._decoder_skipped(), self.head_input(lambda _: hidden[None]):
                hidden = self._run_one_token().logits[0]
        return hidden.float()

    def padded_inputs(self, rows: Sequence[Ints]) -> dict[str, Tensor]:
        token_ids = pad_sequence([self.on_device(row) for row in rows], batch_first=True)
        lengths = self.on_device([len(row) for row in rows])
        real = torch.arange(token_ids.shape[1], device=self.device) < lengths[:, None]
        return {"input_ids": token_ids, "attention_mask": real.long()}

    def run(self, **inputs: Any) -> Any:
        return self.module(**{"use_cache": False, **inputs})

    def run_with_images(self, rows: Ints, positions: Ints, **inputs: Any) -> Any:
        assert self.vision is not None
        # An attention plan knows the images already, and the model's own mask would be for unpacked rows.
        with self.vision.inputs(rows, positions, with_token_types=not self.shares_prompts) as own:
            return self.run(**inputs | own)

    def run_packed(self, token_ids: Ints | Tensor, positions: Ints, plan: AttentionPlan) -> Any:
        row = (token_ids if isinstance(token_ids, Tensor) else self.on_device(token_ids))[None]
        with use_attention_plan(plan):
            # Without a mask, transformers would read each jump in the positions as a new sequence.
            mask = torch.ones_like(row)
            return self.run(input_ids=row, position_ids=self.on_device(positions)[None], attention_mask=mask)

    @contextmanager
    def head_input(self, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """While this is open, the output head gets `replace(hidden)` instead of `hidden`."""
        if self.logits_path == "full_forward":
            yield
            return
        head = output_head(self.module)
        with head.register_forward_pre_hook(lambda _, arguments: replace(arguments[0])):
            yield

    def _until_head(self, run: Callable[[], Any]) -> Tensor:
        try:
            with self.head_input(_stop_at_head):
                hidden: Tensor = run().logits
        except _ReachedHeadError as reached:
            hidden = reached.args[0]
        return hidden.flatten(0, 1)

    def _run_one_token(self) -> Any:
        tree = PrefixTree.of([np.zeros(1, np.int64)])
        if self.shares_prompts:
            return self.run_packed(tree.token_ids, tree.positions, TreeAttention(tree, self.device))
        return self.run(**self.padded_inputs([tree.token_ids]))

    @contextmanager
    def _decoder_skipped(self) -> Iterator[None]:
        """The decoder repeats an earlier output, which the head is not going to see."""
        decoder = text_decoder(self.module)
        if not self._decoder_output:
            hook = decoder.register_forward_hook(lambda *call: self._decoder_output.append(call[-1]))
            with hook, torch.no_grad():
                self._run_one_token()
        decoder.forward = lambda *_, **__: self._decoder_output[0]
        try:
            yield
        finally:
            del decoder.forward
