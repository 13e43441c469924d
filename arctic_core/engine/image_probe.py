"""Compares our passes over images with the model's plain forward pass on its own processor's output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.processor import TOKEN_TYPES, Processor
from arctic_core.api.samples import Prompt
from arctic_core.engine.decoding.decoder import Continuation, Decoder
from arctic_core.engine.model.causal_lm import CausalLM

SIZES = ((56, 112), (112, 84))
REPLY_LENGTH = 3


def probe_pictures(config: ArcticRLClientConfig) -> tuple[Processor, list[Any]]:
    """The model's processor, and two pictures of different shapes."""
    processor = Processor(config.model_name, trust_remote_code=config.trust_remote_code)
    from PIL.Image import fromarray

    if getattr(processor.own.image_processor, "do_image_splitting", False):  # which makes 17 tiles of each
        processor.options["do_image_splitting"] = False
    rng = np.random.default_rng(0)
    return processor, [fromarray(rng.integers(0, 256, (*size, 3), np.uint8)) for size in SIZES]


class ImageProbe:
    """One prompt with two images of different shapes, and a reply."""

    def __init__(self, model: CausalLM, close: Callable[[Tensor, Tensor], bool]) -> None:
        assert model.vision is not None
        self._model, self._vision, self._close = model, model.vision, close
        processor, pictures = probe_pictures(model.config)
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}] * len(SIZES)}]
        inputs = dict(processor.model_inputs(chat, pictures).to(model.device, model.dtype))
        images = list(map(processor.image, pictures))
        self._vision.tensor_ranks = {name: values.ndim for name, values in images[0].tensors.items()}
        self._vision.token_types = [name for name in TOKEN_TYPES if name in inputs]
        self._held = self._vision.hold(images)

        reply = np.random.default_rng(0).integers(model.vocab_size // 4, model.vocab_size // 2, REPLY_LENGTH)
        self._prompt = Prompt(inputs["input_ids"][0], images).keyed_ids
        self._row = np.concatenate([self._prompt, reply])
        tails = {"input_ids": reply, "attention_mask": np.ones_like(reply)}
        for name, tail in (tails | dict.fromkeys(self._vision.token_types, np.zeros_like(reply))).items():
            inputs[name] = torch.cat([inputs[name], model.on_device(tail)[None]], 1)
        # An image's first token shows best whether it sees the later ones.
        places = [(self._row < 0).argmax(), *range(len(self._prompt) - 1, len(self._row))]
        self._places = model.on_device(places)
        with model.head_input(lambda hidden: hidden[:, self._places]):
            logits = model.run(**inputs).logits[0]
        self._expected: Tensor = (logits if len(logits) == len(places) else logits[self._places]).float()

    def _logits(self) -> Tensor:
        hidden, (path,) = self._model.hidden_states([self._row])
        return self._model.logits(hidden[self._model.on_device(path)[self._places]])

    def scores_exactly(self) -> bool:
        found = self._logits()
        return self._close(found[:1], self._expected[:1]) and self._close(found[1:], self._expected[1:])

    def token_types_matter(self) -> bool:
        """On the plain path. Positions are given, so all that the types can change is the mask."""
        names, with_types = self._vision.token_types, self._logits()
        self._vision.token_types = []
        try:
            return not torch.equal(with_types, self._logits())
        finally:
            self._vision.token_types = names

    def decodes_exactly(self, decoder: Decoder[Continuation]) -> bool:
        """Beside a shorter prompt without images."""
        shift = self._vision.position_shift(self._prompt)
        rows = [
            Continuation(self._prompt, "images", REPLY_LENGTH + 1, position_shift=shift),
            Continuation(self._row[-REPLY_LENGTH:], "text", REPLY_LENGTH + 1),
        ]
        found = [decoder.start(rows)[0]]
        for token in self._row[-REPLY_LENGTH:].tolist():
            for row in rows:
                row.token_ids.append(token)
            found.append(decoder.advance()[0])
        return self._close(torch.stack(found), self._expected[1:])
