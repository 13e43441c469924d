"""Rows with pictures for the adapters' tests, and a plain transformers model that knows which are whose."""

import csv

import numpy as np
import torch

from tests.support.tiny_vlms import IDS, SPECIAL, TOKENS, Reference, picture

MARKER = "<|vision_start|><|image_pad|><|vision_end|>"


class PlainModel:
    """A Qwen model that `tests.support.reference` can call with a row's tokens alone."""

    def __init__(self, folder):
        own = Reference(folder)
        self._model, self._processor, self._pictures = own.model, own.processor, {}
        self.named_parameters, self.zero_grad = own.model.named_parameters, own.model.zero_grad

    def tokens(self, text, *pictures):
        return self._processor(text=[text.format(MARKER)], images=list(pictures) or None)["input_ids"][0]

    def show(self, row, pictures):
        self._pictures[tuple(row)] = list(pictures)

    def __call__(self, input_ids, use_cache):
        inputs = {"mm_token_type_ids": (input_ids == IDS["<|image_pad|>"]).int()}
        if pictures := self._pictures[tuple(input_ids[0].tolist())]:
            inputs |= self._processor.image_processor(pictures, return_tensors="pt")
        return self._model(input_ids=input_ids, use_cache=use_cache, **inputs)


def rollouts(model):
    """Prompts, responses, masks and pictures. Two groups differ in pixels alone, and the third is text.

    The last row of each sees another picture between two replies.
    """
    rng, rows, later = np.random.default_rng(0), [], picture(2, 112, 56)
    for pictures in ([picture(0)], [picture(1)], []):
        prompt = model.tokens("{}What?" if pictures else "Why?", *pictures)
        for seen in ([], [later]):
            first, last = (rng.integers(len(SPECIAL), len(TOKENS), n).tolist() for n in (3, 2 + len(rows)))
            observation = model.tokens("See {}.", later) if seen else []
            mask = [1] * len(first) + [0] * len(observation) + [1] * len(last)
            rows.append((prompt, first + observation + last, mask, pictures + seen))
            model.show(prompt + rows[-1][1], pictures + seen)
    return tuple(zip(*rows, strict=True))


def noise(shape, scale, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale


def write_task(folder):
    """A table whose rows ask the same of different pictures, and one row without any. Returns its keys."""
    with (folder / "task.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerows([["prompt", "image"], ["No picture.", ""]])
        for seed in range(4):
            picture(seed).save(folder / f"{seed}.png")
            table.writerow(["What is <image>?", f"{seed}.png"])
    (folder / "reward.py").write_text("def reward(reply):\n    return sum(map(ord, reply)) % 7\n")
    return f"task.train={folder / 'task.csv'}", f"task.reward={folder / 'reward.py'}"
