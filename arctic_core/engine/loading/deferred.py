"""Weights that are read from their files only when, and as far as, their values are needed.

transformers loads these like any tensors, so all its rules for renaming, fusing and tying apply. The model
then takes no memory, as on the `meta` device, and each worker reads just the rows that it keeps.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
KEEPS_ROWS = {aten._to_copy.default, aten.clone.default}
ALIASES = {aten.detach.default, aten.alias.default}
JOINS = {aten.cat.default, aten.stack.default}


class _Values:
    """How to compute a tensor, or only some of its rows."""

    def __init__(
        self,
        whole: Callable[[], Tensor],
        rows: Callable[[slice], Tensor] | None = None,
        view_of: "_Values | None" = None,
    ) -> None:
        self._whole, self._rows, self._view_of = whole, rows, view_of
        self._pinned: Tensor | None = None

    def _is_pinned(self) -> bool:
        return self._pinned is not None or (self._view_of is not None and self._view_of._is_pinned())

    def whole(self) -> Tensor:
        return self._whole() if self._pinned is None else self._pinned

    def rows(self, chosen: slice) -> Tensor:
        return self._rows(chosen) if self._rows and not self._is_pinned() else self.whole()[chosen]

    def pin(self) -> Tensor:
        """Keeps the values in memory from now on, so that they can be changed."""
        if self._view_of is not None:
            self._view_of.pin()
        elif self._pinned is None:
            self._pinned = self._whole().clone()
        return self.whole()


class Deferred(Tensor):
    """Casts, views and concatenations of it are deferred too. Any other op reads it, and keeps nothing."""

    _like: Tensor
    _source: _Values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, values: _Values) -> "Deferred":
        self: Deferred = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
        )
        self._like, self._source = like, values
        return self

    @classmethod
    def of(cls, like: Tensor, read: Callable[[], Tensor]) -> "Deferred":
        """`like` is on `meta`. `read` may give a mapped file, of which only the rows used are then read."""
        return cls(like, _Values(read))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        own = new if isinstance(new, Deferred) else Deferred.of(new.to("meta"), new.detach)
        Tensor.data.__set__(self, own)  # type: ignore[attr-defined]
        self._like, self._source = own._like, own._source

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = self._source.whole().clone()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        given = arguments, options or {}
        if op in ALIASES:
            return cls(arguments[0]._like, arguments[0]._source)
        if op._schema.is_mutable:
            target = arguments[0]
            changed = target._source.pin() if isinstance(target, Deferred) else target
            result = _call(op, ((changed, *arguments[1:]), given[1]), _whole)
            return target if result is changed else result
        inputs = [each for each in tree_leaves(given) if isinstance(each, Tensor)]
        if (op.is_view or op in KEEPS_ROWS | JOINS) and all(isinstance(each, Deferred) for each in inputs):
            return _defer(op, given)
        return _call(op, given, _whole)


def _whole(tensor: Deferred) -> Tensor:
    return tensor._source.whole()


def _call(op: Any, given: Any, replace: Callable[[Deferred], Tensor]) -> Any:
    arguments, options = tree_map_only(Deferred, replace, given)
    return op(*arguments, **options)


def _defer(op: Any, given: Any) -> Any:
    arguments, options = given
    if options.get("device") and options["device"].type != "cpu":
        return _call(op, given, _whole)
    on_meta = arguments, {key: value for key, value in options.items() if key != "device"}
    like = _call(op, on_meta, lambda each: each._like)
    view_of = arguments[0]._source if op.is_view else None
    if not isinstance(like, Tensor):
        return [
            Deferred(each, _Values(lambda index=index: _call(op, given, _whole)[index], view_of=view_of))  # type: ignore[misc]
            for index, each in enumerate(like)
        ]
    by_rows = _by_rows(op, given, like)
    if op is aten.slice.Tensor and by_rows:
        return Deferred(like, _Values(lambda: by_rows(slice(None)), by_rows, view_of))
    return Deferred(like, _Values(lambda: _call(op, given, _whole), by_rows, view_of))


def _by_rows(op: Any, given: Any, like: Tensor) -> Callable[[slice], Tensor] | None:
    """For the ops that make each row from rows of their inputs. Experts are stacked and fused by such."""
    first, *axes = given[0]
    if op is aten.slice.Tensor and axes[:1] == [0]:
        own = range(len(first))[slice(*axes[1:])]
        return lambda rows: first._source.rows(slice(own[rows].start, own[rows].stop, own[rows].step))
    if op is aten.stack.default and axes in ([], [0]):
        return lambda rows: (
            torch.stack(list(map(_whole, first[rows])))
            if first[rows]
            else torch.empty_like(like[:0], device="cpu")
        )
    is_along_columns = op in (*JOINS, aten.transpose.int) and axes and all(axis % like.ndim for axis in axes)
    if op in KEEPS_ROWS or is_along_columns:
        return lambda rows: _call(op, given, lambda each: each._source.rows(rows))
    return None
