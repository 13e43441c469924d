"""Checks and conversions of those arguments of the client's ops that are not samples."""

import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from arctic_core.api.results import ForwardResult
from arctic_core.api.samples import Prompt, Sample, as_prompt, as_token_ids
from arctic_core.errors import InputError

PathLike = str | os.PathLike[str]


def given_outputs(scores: ForwardResult, samples: list[Sample], names: tuple[str, ...]) -> ForwardResult:
    found = {name: scores.outputs.get(name, []) for name in names}
    if any(list(map(len, rows)) != list(map(len, samples)) for rows in found.values()):
        raise InputError(
            f"scores must come from fwd_no_grad on the same samples, with the outputs {list(names)}."
        )
    return ForwardResult(found)


def checked_path(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"path={path!r} must name a folder.")
    text = os.fspath(path)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def completion_samples(
    prompts: Iterable[Prompt | ArrayLike], completions: Iterable[ArrayLike]
) -> list[Sample]:
    heads = [as_prompt(f"prompts[{index}]", row) for index, row in enumerate(prompts)]
    tails = [as_token_ids(f"completions[{index}]", row) for index, row in enumerate(completions)]
    if len(heads) != len(tails):
        raise InputError(f"Got {len(heads)} prompts and {len(tails)} completions. Give one for each.")
    return [
        Sample(
            np.concatenate([head.token_ids, tail]),
            np.arange(len(head) + len(tail)) >= len(head),
            images=head.images,
        )
        for head, tail in zip(heads, tails, strict=True)
    ]
