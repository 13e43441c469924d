"""A frame is a safetensors blob whose metadata describes a tree of tensors and JSON values.

Encoding copies nothing: a frame is a list of buffers, most of them views of the caller's arrays.
Decoding returns views of the input.
"""

import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arctic_core.errors import WireError

VERSION = "DSSST1"
MAX_HEADER_BYTES = 64 << 20
MAX_DEPTH = 64
# Parsed JSON can take thirty times its size. These are the bytes that each mark can come to cost.
PARSED_BYTES = {"{": 80, "[": 80, ":": 100, ",": 40, '"': 30}
MAX_PARSED_BYTES = 512 << 20
LENGTH = struct.Struct("<Q")
PLACEHOLDER = "__dss_empty__"

# In the order in which the safetensors library lays tensors out, which keeps each one aligned.
DTYPES = {
    name: np.dtype(code)
    for name, code in {
        "I64": "<i8",
        "F64": "<f8",
        "F32": "<f4",
        "I32": "<i4",
        "BF16": "<u2",
        "F16": "<f2",
        "I16": "<i2",
        "I8": "i1",
        "U8": "u1",
        "BOOL": "?",
    }.items()
}
_NAMES = {dtype: name for name, dtype in DTYPES.items() if name != "BF16"}
_RANKS = {name: rank for rank, name in enumerate(DTYPES)}

Buffer = bytes | bytearray | memoryview


@dataclass(frozen=True, eq=False)
class BFloat16:
    """numpy has no such type, so this holds the bits."""

    bits: NDArray[np.uint16]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        floats = np.asarray(self.bits.astype(np.uint32) << 16).view(np.float32)
        return floats if dtype is None else floats.astype(dtype)


@dataclass(frozen=True)
class Lazy:
    """A JSON value that is built only as it is written, because it takes far more memory than its text."""

    build: Callable[[], Any]


def _built(value: Any) -> Any:
    if not isinstance(value, Lazy):
        raise TypeError(f"{type(value).__name__} is neither")
    return value.build()


def _parsed_bytes(text: str | bytes | bytearray) -> int:
    if isinstance(text, str):
        return sum(text.count(mark) * cost for mark, cost in PARSED_BYTES.items())
    return sum(text.count(mark.encode()) * cost for mark, cost in PARSED_BYTES.items())


def parse_json(text: str | bytes | bytearray, *, bounded: bool = False) -> Any:
    """`bounded` is for a request, which is refused if it would take too much memory."""
    if bounded and _parsed_bytes(text) > MAX_PARSED_BYTES:
        raise WireError(f"The {len(text)} bytes of JSON hold too many values. Send less at once.")
    try:
        return json.loads(text)
    except RecursionError:
        raise WireError("The JSON is nested too deeply.") from None
    except ValueError as error:
        raise WireError(f"Not valid JSON: {error}.") from None


def _describe(value: Any, path: str, depth: int, tensors: dict[str, tuple[str, NDArray[Any]]]) -> list[Any]:
    """The tree node for `value`. Its tensors are added to `tensors`."""
    if depth > MAX_DEPTH:
        raise WireError(f"The value is nested over {MAX_DEPTH} deep.")
    if isinstance(value, np.ndarray | BFloat16):
        return _describe_tensor(value, path or "__root__", tensors)
    if not isinstance(value, dict | list | tuple):
        return ["j", value]
    if isinstance(value, list) and set(map(type, value)) <= {int, float, str}:
        return ["j", value]
    before = len(tensors)
    items = value.items() if isinstance(value, dict) else enumerate(value)
    nodes = [
        [key, _describe(item, f"{path}.{key}" if path else str(key), depth + 1, tensors)]
        for key, item in items
    ]
    if isinstance(value, tuple):
        return ["u", [node for _, node in nodes]]
    if len(tensors) == before:
        return ["j", value]
    if isinstance(value, list):
        return ["l", [node for _, node in nodes]]
    if not all(isinstance(key, str) for key in value):
        raise WireError(f"A dict that holds tensors needs text keys; {path or 'the root'} has {list(value)}.")
    return ["d", nodes]


def _describe_tensor(value: Any, name: str, tensors: dict[str, tuple[str, NDArray[Any]]]) -> list[Any]:
    array = value.bits if isinstance(value, BFloat16) else value
    kind = "BF16" if isinstance(value, BFloat16) else _NAMES.get(array.dtype.newbyteorder("<"))
    if kind is None:
        raise WireError(f"{name} has the type {array.dtype}, which {VERSION} lacks.")
    # Dotted keys can spell one name twice. Readers go by the tree, so any free name will do.
    while name in tensors or name in ("__metadata__", PLACEHOLDER):
        name += "'"
    tensors[name] = kind, np.ascontiguousarray(array, DTYPES[kind])
    return ["t", name, {"scalar": True}] if array.ndim == 0 else ["t", name]


def build_header(
    tree: Any, layout: Sequence[tuple[str, str, tuple[int, ...]]], op: Mapping[str, Any] | None
) -> bytes:
    """All that precedes the data of tensors given as (name, type, shape)."""
    try:
        metadata = {
            "dss": json.dumps({"v": VERSION, "tree": tree}, default=_built),
            **({"op": json.dumps(op)} if op else {}),
        }
    except TypeError as error:
        raise WireError(f"A frame holds only tensors and JSON values: {error}.") from None
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, kind, shape in layout:
        start, end = end, end + math.prod(shape) * DTYPES[kind].itemsize
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise WireError(
            f"The frame's header has {len(text)} bytes, over {MAX_HEADER_BYTES}. Send less at once."
        )
    return LENGTH.pack(len(text)) + text


def encode(value: Any, op: Mapping[str, Any] | None = None) -> list[memoryview]:
    tensors: dict[str, tuple[str, NDArray[Any]]] = {}
    tree = _describe(value, "", 0, tensors)
    tensors = tensors or {PLACEHOLDER: ("U8", np.zeros(1, np.uint8))}
    names = sorted(tensors, key=lambda name: (_RANKS[tensors[name][0]], name))
    header = build_header(tree, [(name, tensors[name][0], tensors[name][1].shape) for name in names], op)
    return [memoryview(header), *(tensors[name][1].reshape(-1).view(np.uint8).data for name in names)]


def decode(frame: Buffer, *, bounded: bool = False) -> tuple[Any, dict[str, Any]]:
    """The value, and the frame's `op` metadata."""
    view = memoryview(frame)
    size = LENGTH.unpack_from(view)[0] if len(view) >= LENGTH.size else 0
    if not 0 < size <= min(MAX_HEADER_BYTES, len(view) - LENGTH.size):
        pickled = bytes(view[:1]) == b"\x80" or bytes(view[:2]) == b"PK"
        raise WireError(
            f"Not a {VERSION} frame: " + ("pickles are refused." if pickled else "it is cut short.")
        )
    start = LENGTH.size + size
    try:
        header = parse_json(bytes(view[LENGTH.size : start]), bounded=bounded)
        metadata = header.pop("__metadata__")
        structure, op = (
            parse_json(text, bounded=bounded) for text in (metadata["dss"], metadata.get("op") or "{}")
        )
        if structure["v"] != VERSION or not isinstance(op, dict):
            raise WireError(f"The frame's version is {structure['v']!r:.40}, or its op is not an object.")
        return _build(structure["tree"], 0, _read_tensors(header, view[start:])), op
    except WireError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise WireError(f"Not a {VERSION} frame: its header is malformed ({error!r:.100}).") from None


def _read_tensors(header: dict[str, Any], data: memoryview) -> dict[str, tuple[str, NDArray[Any]]]:
    tensors = {}
    end = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        kind, shape, (first, last) = entry["dtype"], entry["shape"], entry["data_offsets"]
        sound = len(shape) <= MAX_DEPTH and all(type(side) is int and side >= 0 for side in shape)
        if (
            not sound
            or first != end
            or last - first != math.prod(shape) * DTYPES[kind].itemsize
            or last > len(data)
        ):
            raise WireError(
                f"The tensor {name!r:.80} does not fit its place in the frame, which may be cut short."
            )
        tensors[name] = kind, np.frombuffer(data[first:last], DTYPES[kind]).reshape(shape)
        end = last
    if end != len(data):
        raise WireError(f"The frame has {len(data) - end} bytes after its last tensor.")
    return tensors


def _build(node: list[Any], depth: int, tensors: dict[str, tuple[str, NDArray[Any]]]) -> Any:
    if depth > MAX_DEPTH:
        raise WireError(f"The frame is nested over {MAX_DEPTH} deep.")
    match node:
        case ["t", name, *options]:
            # Taken rather than looked up, or a small frame could name one large tensor a million times.
            kind, array = tensors.pop(name)
            array = array.reshape(()) if options and options[0].get("scalar") else array
            return BFloat16(array) if kind == "BF16" else array
        case ["j", value]:
            return value
        case ["d", list(items)]:
            return {key: _build(item, depth + 1, tensors) for key, item in items}
        case ["l" | "u" as kind, list(items)]:
            return (list if kind == "l" else tuple)(_build(item, depth + 1, tensors) for item in items)
    raise WireError(f"The frame has an unknown node {node!r:.60}.")
