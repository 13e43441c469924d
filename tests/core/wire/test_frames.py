import json
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
import torch

from arctic_core import Capabilities, InputError, Op, PPOLoss, WireError
from arctic_core.ops.definitions import ForwardBackward
from arctic_core.wire import chunks, frames, native
from arctic_core.wire.frames import BFloat16
from tests.support import reference


def bfloat16(values):
    return BFloat16(torch.tensor(values).bfloat16().view(torch.uint16).numpy())


def random_value(rng, depth=0):
    kind = rng.integers(7 if depth < 4 else 3)
    if kind == 0:
        return [None, True, -7, 0.5, "zoë", [], {}, [1, 2.5]][rng.integers(8)]
    if kind in (1, 2):
        name = rng.choice(list(frames.DTYPES))
        values = np.asarray(rng.normal(0, 50, rng.integers(0, 6, rng.integers(4)))).T
        return (
            bfloat16(values)
            if name == "BF16"
            else np.asarray(np.abs(values).clip(0, 120), frames.DTYPES[name])
        )
    items = [random_value(rng, depth + 1) for _ in range(rng.integers(4))]
    return {3: list, 4: tuple}.get(kind, lambda items: dict(zip(["a", "é", "key"], items, strict=False)))(
        items
    )


def plain(value):
    if isinstance(value, BFloat16):
        return "bf16", plain(value.bits)
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tolist()
    if isinstance(value, dict | list) and "array" not in repr(value):
        return json.loads(json.dumps(value))  # the format keeps such a subtree as JSON, which has no tuples
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def cut(value, kind="request_chunk", max_bytes=8300):
    return [b"".join(chunk) for chunk in chunks.split(frames.encode(value), kind, max_bytes, "fwd-bwd")]


def test_values_survive_frames_and_shuffled_chunks():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        value = {"root": random_value(rng)}
        decoded, op = frames.decode(b"".join(frames.encode(value, {"k": seed})))
        assert (plain(decoded), op) == (plain(value), {"k": seed})
        pieces = cut(value)
        assert max(map(len, pieces)) <= 8300
        shuffled = [pieces[index] for index in rng.permutation(len(pieces))]
        assert plain(frames.decode(chunks.join(shuffled, "request_chunk"))[0]) == plain(value)


def test_both_peers_read_our_bytes_and_write_the_same(peer, tmp_path):
    values = [{"a": np.array([1, 2], np.int32)}, np.array(3.5), {"no": "tensor"}]
    values += [
        {"root": random_value(np.random.default_rng(seed)), "pad": np.zeros(seed, np.uint8)}
        for seed in range(150)
    ]
    for index, value in enumerate(values):
        (tmp_path / f"{index}.frame").write_bytes(b"".join(frames.encode(value)))
        for number, chunk in enumerate(cut(value, max_bytes=8400)):
            (tmp_path / f"{index}.chunk{number}").write_bytes(chunk)
    assert peer("codec.py", tmp_path) == len(values)
    for index, value in enumerate(values):
        for name in ("arctic", "sdk"):
            theirs = (tmp_path / f"{index}.{name}").read_bytes()
            assert theirs == (tmp_path / f"{index}.frame").read_bytes()
            pieces = [file.read_bytes() for file in tmp_path.glob(f"{index}.{name}-chunk*")]
            assert plain(frames.decode(chunks.join(pieces, "result_chunk"))[0]) == plain(value)


def test_bfloat16_widens_as_torch_does():
    values = np.random.default_rng(0).integers(0, 2**32, 100_000, dtype=np.uint32).view(np.float32)
    np.testing.assert_array_equal(
        np.asarray(bfloat16(values)), torch.tensor(values).bfloat16().float().numpy()
    )


def test_dotted_keys_and_big_endian_arrays_keep_their_values():
    decoded, _ = frames.decode(
        b"".join(frames.encode({"a.b": np.array([1], ">i4"), "a": {"b": np.array([2])}}))
    )
    assert (decoded["a.b"].tolist(), decoded["a"]["b"].tolist()) == ([1], [2])


def test_encoding_and_chunking_copy_nothing_and_joining_copies_once():
    value = np.zeros(1 << 21, np.int64)
    pieces = cut(value, max_bytes=1 << 20)
    peaks = []
    for work in (
        lambda: chunks.split(frames.encode(value), "request_chunk", 1 << 20),
        lambda: frames.decode(chunks.join(pieces, "request_chunk")),
    ):
        tracemalloc.start()
        work()
        peaks.append(tracemalloc.get_traced_memory()[1] / value.nbytes)
        tracemalloc.stop()
    assert peaks == [pytest.approx(0, abs=0.05), pytest.approx(1, abs=0.05)]


def test_a_damaged_frame_raises_only_wire_error_and_a_damaged_chunk_never_passes():
    refused = 0
    for seed in range(3000):
        rng = np.random.default_rng(seed)
        value = {"root": random_value(rng), "row": np.arange(4)}
        frame, pieces = b"".join(frames.encode(value)), cut(value)
        victim = rng.integers(len(pieces))

        def damage(data, rng=rng):
            at = rng.integers(len(data))
            return [data[:at], data[:at] + rng.bytes(1) + data[at + 1 :], data[:at] + b"9" + data[at + 1 :]][
                rng.integers(3)
            ]

        try:
            frames.decode(damage(frame))
        except WireError:
            refused += 1
        try:
            joined = chunks.join(
                [*pieces[:victim], damage(pieces[victim]), *pieces[victim + 1 :]], "request_chunk"
            )
        except WireError:
            continue
        assert bytes(joined) == frame
    assert refused > 2000


def handmade(tree, data=b"", **tensors):
    dss = tree if isinstance(tree, str) else json.dumps({"v": "DSSST1", "tree": tree})
    header = json.dumps({"__metadata__": {"dss": dss}, **tensors}).encode()
    return struct.pack("<Q", len(header)) + header + data


BYTE = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pickle.dumps({"a": 1}), "pickles are refused"),
        (struct.pack("<Q", 1 << 60), "cut short"),
        (handmade("[" * 100_000), "nested too deeply"),
        (handmade(json.loads('["l",[' * 70 + "]]" * 70)), "nested over 64"),
        (handmade('{"v": "DSSST2", "tree": ["j", 1]}'), "DSSST2"),
        (handmade(["t", "a"], b"x", a=BYTE | {"shape": [1 << 40]}), "does not fit"),
        (handmade(["t", "a"], b"x", a=BYTE | {"shape": [-1, -1]}), "does not fit"),
        (handmade(["t", "a"], b"x", a=BYTE, b=BYTE), "does not fit"),
        (handmade(["t", "a"], b"xy", a=BYTE), "1 bytes after"),
        (handmade(["t", "a"], b"x", a=BYTE | {"dtype": "O"}), "malformed"),
        (handmade(["l", [["t", "a"], ["t", "a"]]], b"x", a=BYTE), "malformed"),
        (handmade(["x", 1]), "unknown node"),
    ],
    ids=range(12),
)
def test_malformed_frames(frame, message):
    with pytest.raises(WireError, match=message):
        frames.decode(frame)


@pytest.mark.parametrize("value", [np.array(["text"]), {1: np.zeros(1)}, {"a": object()}])
def test_values_that_no_frame_can_hold(value):
    with pytest.raises(WireError):
        frames.encode(value)


LIMITS = Capabilities(vocab_size=100, max_seq_len=1 << 30, has_tokenizer=False, shares_prompts=True)


def packed_request(samples):
    loss = PPOLoss(kl_coef=0.5, dual_clip=None)
    body = ForwardBackward(loss.batch(samples), loss, 0.5)
    return body, frames.decode(b"".join(frames.encode(native.pack_body(body))))[0]


@pytest.mark.parametrize("samples", [[], reference.grouped_samples() * 2])
def test_a_ragged_batch_unpacks_to_itself(samples):
    body, packed = packed_request(samples)
    found = native.unpack_body(Op.FORWARD_BACKWARD, packed, LIMITS)
    assert found.loss == body.loss
    assert plain(vars(found.batch)) == plain(vars(body.batch))


def test_a_batch_that_would_unpack_too_large_is_refused():
    _, packed = packed_request([])
    layout = np.array([np.arange(60_000), np.full(60_000, 10_000), np.zeros(60_000)], np.int32)
    packed["batch"]["rows"]["layout"] = layout
    with pytest.raises(InputError, match="A request may hold"):
        native.unpack_body(Op.FORWARD_BACKWARD, packed, LIMITS)
