"""Our own requests and replies as frame values, for a server that advertises the extensions.

A batch travels ragged, with each shared prefix once, each image once, and runs of equal values once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass, replace
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arctic_core.api.batch import Batch, join
from arctic_core.api.config import OptimizerConfig
from arctic_core.api.images import Image, distinct, images_in, unkeyed
from arctic_core.api.jobs import Capabilities
from arctic_core.api.outputs import checked_top_k, input_columns
from arctic_core.api.results import Generation
from arctic_core.api.row_keys import prefix_order, shared_with_previous
from arctic_core.api.samples import (
    Ints,
    Prompt,
    as_token_ids,
    check_row,
    checked_learning_rate,
    checked_temperature,
)
from arctic_core.api.sampling_params import SamplingParams, SequenceRequest, sequence_requests
from arctic_core.errors import InputError
from arctic_core.ops.definitions import OPERATIONS, Op, Operation
from arctic_core.plugins import find_loss

EXTENSIONS = (
    "long_polling",
    "request_keys",
    "ragged_batches",
    "turns",
    "finished_requests",
    "separate_calls",
)
OUT_OF_TURN = "out_of_turn"
# The client's settings that a job's `arctic_config` may pass on to the engine.
ENGINE_KEYS = (
    "seed",
    "head",
    "head_bias",
    "head_init_std",
    "optimizer",
    "lora",
    "dtype",
    "device",
    "colocate",
    "max_seq_len",
    "max_tokens_per_micro_batch",
    "activation_checkpointing",
    "offload_optimizer",
    "max_concurrent_sequences",
    "max_cache_tokens",
    "images",
    "freeze_vision_tower",
)
# Packing can shrink a request a thousandfold, so these bound what it unpacks to.
MAX_REQUEST_TOKENS = 1 << 25
MAX_REQUEST_ROWS = 1 << 16


def _pack_runs(values: NDArray[Any]) -> dict[str, Any]:
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]])[: len(values)])
    if len(starts) * 2 >= len(values):
        return {"values": values}
    return {"values": values[starts], "counts": np.diff(starts, append=len(values)).astype(np.int32)}


def _unpack_runs(packed: Mapping[str, Any], length: int, dtype: type) -> NDArray[Any]:
    values: NDArray[Any] = np.asarray(packed["values"]).astype(dtype)
    counts = np.asarray(packed.get("counts", np.ones(values.shape)), np.int64)
    if (
        values.ndim != 1
        or counts.min(initial=0) < 0
        or counts.max(initial=0) > length
        or counts.sum() != length
    ):
        raise InputError(f"An array of the batch does not have its {length} values.")
    return np.repeat(values, counts)


def _pack_rows(rows: list[Ints], images: Sequence[Image]) -> dict[str, Any]:
    """The tokens of `images[i]` go as `-1 - i`. The receiver works each key out again from the pixels."""
    order = prefix_order(rows)
    shared = shared_with_previous([rows[index] for index in order])[: len(rows)]
    tails = [rows[index][start:] for index, start in zip(order, shared, strict=True)]
    layout = np.array([order, shared, list(map(len, tails))], np.int32)
    tokens, images = join(tails, np.int64), sorted(images, key=lambda image: image.key)
    tokens[tokens < 0] = -1 - np.searchsorted([image.key for image in images], tokens[tokens < 0])
    packed = {"layout": layout, "tails": tokens.astype(np.int32)}
    listed = [{"token_ids": image.token_ids, "tensors": dict(image.tensors)} for image in images]
    return packed | {"images": listed} if images else packed


def _unpack_rows(packed: Mapping[str, Any], capabilities: Capabilities) -> list[Prompt]:
    layout, tails = np.asarray(packed["layout"], np.int32), as_token_ids("tails", packed["tails"])
    if layout.shape[1] > MAX_REQUEST_ROWS or layout[1:].sum(dtype=np.int64) > MAX_REQUEST_TOKENS:
        raise InputError(f"A request may hold {MAX_REQUEST_ROWS} rows and {MAX_REQUEST_TOKENS} tokens.")
    order, shared, lengths = layout.tolist()
    if layout.min(initial=0) < 0 or sum(lengths) != len(tails) or sorted(order) != list(range(len(order))):
        raise InputError("The rows' layout does not fit their tokens.")
    images = [Image(each["token_ids"], each["tensors"]) for each in packed.get("images", ())]
    if images:
        if tails.min(initial=0) < -len(images):
            raise InputError("A row names an image that the request does not have.")
        tails = np.where(tails < 0, np.array([image.key for image in images])[(-1 - tails).clip(0)], tails)
    rows, row, end = {}, tails[:0], 0
    for index, num_shared, length in zip(order, shared, lengths, strict=True):
        end += length
        row = np.concatenate([row[:num_shared], tails[end - length : end]])
        own = images_in(row, images) if images else ()
        rows[index] = Prompt(unkeyed(row, own), own)
        check_row(f"row {index}", rows[index], capabilities)
    return [rows[index] for index in range(len(rows))]


def _pack_batch(batch: Batch) -> dict[str, Any]:
    return {
        "rows": _pack_rows(batch.rows(batch.token_ids), batch.images),
        "loss_mask": _pack_runs(batch.loss_mask),
        "fields": {name: _pack_field(values) for name, values in batch.fields.items()},
    }


def _pack_field(values: NDArray[Any]) -> dict[str, Any]:
    """Only plain fields go in runs, so that no field unpacks to more than the limit on tokens allows."""
    return _pack_runs(values) if values.ndim == 1 and values.dtype == np.float32 else {"whole": values}


def _unpack_field(packed: Mapping[str, Any], length: int) -> NDArray[Any]:
    if "whole" not in packed:
        return _unpack_runs(packed, length, np.float32)
    values = np.array(packed["whole"])
    if values.ndim not in (1, 2) or len(values) != length or values.dtype not in (np.float32, np.int64):
        raise InputError(f"A column of the batch must have {length} entries of float32 or int64.")
    return values


def _unpack_batch(packed: Mapping[str, Any], names: tuple[str, ...], capabilities: Capabilities) -> Batch:
    rows = _unpack_rows(packed["rows"], capabilities)
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    mask = _unpack_runs(packed["loss_mask"], int(offsets[-1]), np.bool_)
    if mask[offsets[offsets < len(mask)]].any():
        raise InputError("A row's first token has no log-prob, so its loss_mask must be 0.")
    columns = {name: _unpack_field(packed["fields"][name], int(mask.sum())) for name in names}
    images = distinct(image for row in rows for image in row.images)
    batch = Batch(join([row.keyed_ids for row in rows], np.int64), mask, offsets, columns, images)
    if images and (batch.token_ids[mask] < 0).any():
        raise InputError("An image's tokens have no log-probs, so their loss_mask must be 0.")
    batch.check_candidates(capabilities.vocab_size)
    return batch


def _pack_sequences(sequences: list[SequenceRequest]) -> dict[str, Any]:
    images = distinct(image for row in sequences for image in row.images)
    numbers = {params: index for index, params in enumerate(dict.fromkeys(row.params for row in sequences))}
    return {
        "prompts": _pack_rows([row.prompt for row in sequences], images),
        "params": [params.model_dump(mode="json", exclude_defaults=True) for params in numbers],
        "rows": [[numbers[row.params], row.max_tokens, row.seed] for row in sequences],
    }


def _unpack_sequences(packed: Mapping[str, Any], capabilities: Capabilities) -> list[SequenceRequest]:
    sequences = []
    prompts = _unpack_rows(packed["prompts"], capabilities)
    for prompt, (index, max_tokens, seed) in zip(prompts, packed["rows"], strict=True):
        params = SamplingParams(**packed["params"][index] | {"n": 1, "max_tokens": max_tokens, "seed": None})
        (checked,) = sequence_requests([prompt], params, capabilities)
        sequences.append(replace(checked, seed=None if seed is None else abs(int(seed))))
    return sequences


def pack_body(op: Operation[Any]) -> dict[str, Any]:
    packers: dict[str, Callable[[Any], Any]] = {
        "batch": _pack_batch,
        "sequences": _pack_sequences,
        "optimizer": lambda settings: settings.model_dump(mode="json"),
        "loss": lambda loss: {"name": loss.name, "settings": loss.model_dump(mode="json")},
    }
    return {key: packers[key](value) if key in packers else value for key, value in op.body.items()}


def unpack_body(op: Op, packed: Mapping[str, Any], capabilities: Capabilities) -> Operation[Any]:
    """Reads only the op's own arguments, and checks each: this is a stranger's input."""
    loss = find_loss(packed["loss"]["name"]).parse(packed["loss"]["settings"]) if "loss" in packed else None
    columns = loss.batch_fields if loss else input_columns(packed.get("outputs", ()))
    readers: dict[str, Callable[[Any], Any]] = {
        "batch": lambda value: _unpack_batch(value, columns, capabilities),
        "sequences": lambda value: _unpack_sequences(value, capabilities),
        "loss": lambda _: loss,
        "outputs": lambda value: tuple(map(str, value)),
        "in_flight": bool,
        "top_k": lambda value: checked_top_k("top_k", value, capabilities.vocab_size),
        "temperature": checked_temperature,
        "learning_rate": checked_learning_rate,
        "optimizer": OptimizerConfig.parse,
    }
    names = [each.name for each in fields(OPERATIONS[op])]
    if not readers.keys() >= set(names):  # an op with a path has its own route, which names no folder
        raise InputError(f"This route does not take {op}.")
    return OPERATIONS[op](**{name: readers[name](packed[name]) for name in names if name in packed})


def pack_result(op: Op, result: Any) -> Any:
    if op is not Op.GENERATE:
        return asdict(result) if is_dataclass(OPERATIONS[op].reply_type) else result
    # Text goes as a tensor, because a frame's header has room for far less.
    texts = [(reply.text or "").encode(errors="surrogatepass") for reply in result]
    tops = [each for reply in result for each in reply.top_logprobs or ()]
    return {
        "token_ids": np.fromiter(chain.from_iterable(reply.token_ids for reply in result), np.int32),
        "logprobs": np.fromiter(chain.from_iterable(reply.logprobs for reply in result), np.float32),
        "top_sizes": np.fromiter(map(len, tops), np.int32),
        "top_token_ids": np.fromiter(chain.from_iterable(tops), np.int32),
        "top_logprobs": np.fromiter(chain.from_iterable(each.values() for each in tops), np.float32),
        "text": np.frombuffer(b"".join(texts), np.uint8),
        "replies": [
            [
                len(reply.token_ids),
                None if reply.text is None else len(text),
                reply.top_logprobs is not None,
                reply.finish_reason,
                reply.weight_version,
                reply.weight_versions
                and [[version, len(list(own))] for version, own in groupby(reply.weight_versions)],
            ]
            for reply, text in zip(result, texts, strict=True)
        ],
    }


def unpack_result(op: Op, packed: Any) -> Any:
    if op is not Op.GENERATE:
        kind = OPERATIONS[op].reply_type
        return kind(**packed) if isinstance(kind, type) and is_dataclass(kind) else packed
    token_ids, logprobs, texts = packed["token_ids"], packed["logprobs"], packed["text"].data
    pairs = zip(packed["top_token_ids"].tolist(), packed["top_logprobs"].tolist(), strict=True)
    tops = (dict(islice(pairs, size)) for size in packed["top_sizes"].tolist())
    replies, end, text_end = [], 0, 0
    for length, num_bytes, has_top, reason, oldest, runs in packed["replies"]:
        start, end = end, end + length
        text_start, text_end = text_end, text_end + (num_bytes or 0)
        text = None if num_bytes is None else str(texts[text_start:text_end], "utf-8", "surrogatepass")
        top = list(islice(tops, length)) if has_top else None
        versions = runs and [version for version, count in runs for _ in range(count)]
        replies.append(
            Generation(
                token_ids[start:end].tolist(),
                logprobs[start:end].tolist(),
                text,
                reason,
                oldest,
                versions,
                top,
            )
        )
    return replies
