"""Runs code on tensors that are far larger than this machine's memory, and counts their bytes.

An op on a large tensor runs on `meta`, for the shape of its result. That result gets addresses but no pages,
and reads as zeros. Small tensors are real, so code that looks at values, as the probes do, needs no change.
Needs glibc, whose allocator does the counting.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

LARGE_BYTES = 1 << 18
M_MMAP_THRESHOLD = -3
MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in MALLINFO_FIELDS.split())


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _is_large(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.is_meta and tensor.nbytes >= LARGE_BYTES


def _zeroed(tensor: Tensor) -> Tensor:
    return tensor if _is_large(tensor) else tensor.zero_()


class ShapesOnly(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._libc = ctypes.CDLL(None)
        self._libc.mallinfo2.restype = _Mallinfo
        self._libc.mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)  # so that each large tensor gets fresh pages
        self._before = self._allocated()
        self._peak = 0

    def _allocated(self) -> int:
        counts = self._libc.mallinfo2()
        return counts.hblkhd + counts.uordblks

    def live_bytes(self) -> int:
        return self._allocated() - self._before

    def take_peak(self) -> int:
        """The most live bytes since the last call."""
        peak, self._peak = max(self._peak, self.live_bytes()), 0
        return peak

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if active_fake_mode():  # as DTensor works out a result's shape
            return op(*arguments, **options or {})
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a subclass turns this into ops on plain tensors, which come back here
        options = options or {}
        inputs = _tensors((arguments, options))
        makes_one = op.namespace == "aten" and not inputs and "Tensor" in str(op._schema.returns)
        only_looks = op.is_view or torch.Tag.inplace_view in op.tags or op is torch.ops.aten.equal.default
        on_meta = str(options.get("device")) == "meta"
        if only_looks or on_meta or not (makes_one or any(map(_is_large, inputs))):
            return op(*arguments, **options)
        result = (self._skip if op._schema.is_mutable else self._allocate)(op, arguments, options)
        if any(map(_is_large, _tensors(result) or inputs)):
            self._peak = max(self._peak, self.live_bytes())
        return result

    def _skip(self, op: Any, arguments: Any, options: Any) -> Any:
        given = dict(zip((each.name for each in op._schema.arguments), arguments, strict=False)) | options
        written = [
            given[each.name] for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        for tensor in _tensors(written):
            _zeroed(tensor)
        return written[0] if op._schema.returns else None

    def _allocate(self, op: Any, arguments: Any, options: Any) -> Any:
        real_of: dict[Any, Tensor] = {}

        def to_meta(real: Tensor) -> Tensor:
            blank = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="meta")
            real_of[blank.untyped_storage()] = real
            return blank

        def from_meta(blank: Tensor) -> Tensor:
            if (
                base := real_of.get(blank.untyped_storage())
            ) is not None:  # a view that its op does not declare
                return base.as_strided(
                    blank.shape, blank.stride(), base.storage_offset() + blank.storage_offset()
                )
            return _zeroed(torch.empty_strided(blank.shape, blank.stride(), dtype=blank.dtype, device="cpu"))

        own_arguments, own_options = tree_map_only(Tensor, to_meta, (arguments, options))
        if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
            own_options["device"] = "meta"
        blanks = op(*own_arguments, **own_options)
        results = _tensors(blanks)
        is_needed = (
            results[0].dtype == torch.bool
            if real_of
            else not any(each.is_floating_point() and each.nbytes >= LARGE_BYTES for each in results)
        )
        return op(*arguments, **options) if is_needed else tree_map_only(Tensor, from_meta, blanks)
