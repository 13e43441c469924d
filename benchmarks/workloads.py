"""Inputs. With lengths fixed, time does not depend on content, so they are random."""

import re
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from harness import MODEL

LEARNING_RATE = 1e-6
_random = np.random.default_rng(0)


@dataclass(frozen=True)
class Grpo:
    model: str
    steps: list[list[str]]
    """Each step's prompts. They differ, so that nothing can be carried from one step to the next."""
    group_size: int
    new_tokens: int


@dataclass(frozen=True)
class Rows:
    """Training rows: each is its tokens, and how many at its end are trained on."""

    model: str
    steps: list[list[tuple[list[int], int]]]


@dataclass(frozen=True)
class Requests:
    """Sampling requests: each is a prompt and its reply's length."""

    model: str
    steps: list[list[tuple[list[int], int]]]
    turns: int = 1
    observation: tuple[int, ...] = ()
    """What follows each reply in the next turn's prompt."""


def tokens(count: int) -> list[int]:
    return list(_random.integers(1000, 9000, count).tolist())


@cache
def _words(model: str) -> list[str]:
    """Each is one token, wherever it stands."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = (tokenizer.decode([token]) for token in range(1000, 9000))
    return [text for text in texts if re.fullmatch(" [a-z]+", text) and len(tokenizer.encode(text)) == 1]


def grpo(shape: tuple[int, int, int, int], num_steps: int, model: str = MODEL) -> Grpo:
    """`shape` is prompts, their tokens (give or take 8), replies to each, and their tokens."""
    prompts, length, group_size, new_tokens = shape
    lengths = [length + (8 if index % 2 else -8) * (prompts > 1) for index in range(prompts)]
    steps = [["".join(_random.choice(_words(model), each)) for each in lengths] for _ in range(num_steps)]
    return Grpo(model, steps, group_size, new_tokens)


def reward(text: str) -> float:
    """Arbitrary, and different within a group, so that every row has a gradient."""
    return zlib.crc32(text.encode()) / 2**32


def advantages(texts: list[str], group_size: int) -> np.ndarray:
    rewards = np.array([reward(text) for text in texts]).reshape(-1, group_size)
    if group_size == 1:
        return rewards.ravel()
    centred = rewards - rewards.mean(1, keepdims=True)
    return (centred / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)).ravel()


def small_model(folder: Path, vocab_size: int) -> str:
    """A random four-layer Qwen2, for inputs on which a real model would take a CPU too long."""
    from transformers import AutoModelForCausalLM, Qwen2Config

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = Qwen2Config(vocab_size=vocab_size, num_key_value_heads=2, tie_word_embeddings=True, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
