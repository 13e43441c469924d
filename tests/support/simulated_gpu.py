"""Two simulated GPUs. A tensor on one holds a CPU tensor, and tells Python that it is on cuda:N.

To C++ it is on torch's Python-only backend, because autograd would ask a real driver about "cuda". Values
are real, the engine takes its CUDA branches, and mixing devices raises as CUDA would. `install` changes
torch for good, so it needs a process of its own.
"""

import gc
import logging
import weakref
from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.utils.checkpoint
from torch.nn import functional
from torch.nn.attention.flex_attention import AuxOutput
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from arctic_core.engine.model import flex_attention
from arctic_core.engine.runner import compute_thread

aten = torch.ops.aten
BACKEND = "simulated"
NUM_GPUS, MEMORY_BYTES = 2, 80 << 30
COPIES = {aten.copy_.default, aten._to_copy.default}
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# What CUDA has a kernel for, and a CPU has not.
CUDA_ONLY = {aten.histc.default: lambda values, *bins: values.double().histc(*bins).to(values.dtype)}

events = Counter()
"""How often the host has had to wait for a GPU, and which attention has run."""
_faults = []
_storages = weakref.WeakKeyDictionary()
_latest = SimpleNamespace(device=torch.device("cuda", 0))


def _indexed(device):
    device = torch.device("cuda", device) if isinstance(device, int | None) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def memory_allocated(device=None):
    return sum(storage.nbytes() for storage, place in list(_storages.items()) if place == _indexed(device))


class _Storage:
    def __init__(self, inner, device):
        self.inner, self.device = inner, device

    def __getattr__(self, name):
        return getattr(self.inner, name)


class OnGpu(torch.Tensor):
    is_cuda = True
    device = property(lambda self: self.place)

    def __new__(cls, inner, place):
        self = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=f"{BACKEND}:0"
        )
        self.inner, self.place = inner, place
        _storages[inner.untyped_storage()] = place
        return self

    # With these two, `Module.to` keeps each parameter's identity, as it does for a real GPU.
    def __tensor_flatten__(self):
        return ["inner"], self.place

    @staticmethod
    def __tensor_unflatten__(tensors, place, *_):
        return OnGpu(tensors["inner"], place)

    def __repr__(self):
        return f"OnGpu({self.inner}, {self.place})"

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.inner, self.place = other.inner, other.place

    def data_ptr(self):
        return self.inner.data_ptr()

    def untyped_storage(self):
        return _Storage(self.inner.untyped_storage(), self.place)

    def set_(self, storage):
        return OnGpu(self.inner.set_(storage.inner), storage.device)

    def tolist(self):
        return self.cpu().tolist()

    def to(self, *arguments, copy=False, **options):
        device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
        if arguments and isinstance(arguments[0], OnGpu):
            device, arguments = arguments[0].place, (arguments[0].place, dtype)
        if device is not None and _indexed(device) == self.place:
            return super().to(dtype=dtype or self.dtype, copy=copy)
        return super().to(*arguments, copy=copy, **options)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            own = _sdpa if function is functional.scaled_dot_product_attention else function
            return own(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


# torch's own tree functions would take most of the tests' time.
def _tensors(values):
    for each in values:
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from _tensors(each)


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, each) for each in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _unwrapped(value):
    return _mapped(lambda tensor: tensor.inner if isinstance(tensor, OnGpu) else tensor, value)


def _refuse(op):
    _faults.append(f"Expected all tensors to be on the same device, in {op}")
    # An exception in a backward pass would abort the process on this backend.
    if torch._C._current_graph_task_id() == -1:
        raise RuntimeError(_faults[-1])


def _check(op, args, kwargs, flat, target):
    """Applies CUDA's rules on mixing devices, and counts what would make the host wait."""
    gpus = {each.place for each in flat if isinstance(each, OnGpu)}
    on_host = [each for each in flat if not isinstance(each, OnGpu)]
    if op in COPIES:
        is_blocking = not (kwargs.get("non_blocking") or args[2:] == (True,))
        events["waits"] += is_blocking and (bool(on_host) or target.type == "cpu")
        return
    writes_to_host = op._schema.is_mutable and any(each is args[0] for each in on_host)
    on_host = [each for each in on_host if each.ndim]  # a scalar may be on the host
    if op in INDEXING and isinstance(args[0], OnGpu):  # and so may indices, which are then copied
        indices = [each for each in args[1] if each is not None]
        events["waits"] += any(each.dtype == torch.bool or not each.is_cuda for each in indices)
        on_host = [each for each in on_host if not any(each is index for index in indices)]
    elif NEEDS_VALUES.intersection(op.tags) and kwargs.get("output_size") is None:
        events["waits"] += 1
    if op.overloadpacket.__name__.endswith("_like") or op.overloadpacket.__name__.startswith("new_"):
        return
    if len(gpus) > 1 or (gpus and on_host) or writes_to_host or kwargs.get("generator") is not None:
        _refuse(op)


def _run(op, args, kwargs):
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    flat = list(_tensors([*args, *kwargs.values()]))
    place = next((each.place for each in flat if isinstance(each, OnGpu)), None)
    asked = kwargs.get("device")
    if asked is not None and asked.type == BACKEND:  # C++ wants one like a tensor that it was given
        asked = place or _latest.device
    if place is None and (asked is None or asked.type != "cuda"):
        return op(*args, **kwargs)
    target = _indexed(asked or (args[0].device if op is aten.copy_.default else place))
    if target.type == "cuda":
        _latest.device = target
    _check(op, args, kwargs, flat, target)
    own_args, own_kwargs = _unwrapped(args), {name: _unwrapped(each) for name, each in kwargs.items()}
    if asked is not None and asked.type == "cuda":
        own_kwargs["device"] = torch.device("cpu")
    result = CUDA_ONLY.get(op, op)(*own_args, **own_kwargs)
    if target.type != "cuda" or result is None:
        return result
    changes_view = torch.Tag.inplace_view in op.tags
    if op._schema.is_mutable and not changes_view:
        return kwargs.get("out", args[0])
    # A view of an ordinary tensor is an ordinary tensor, even in inference mode.
    is_inference = torch.is_inference_mode_enabled() and not (op.is_view and not args[0].is_inference())
    with torch.inference_mode(is_inference):
        wrapped = _mapped(lambda inner: OnGpu(inner, target), result)
    return return_and_correct_aliasing(op, args, kwargs, wrapped) if changes_view else wrapped


class _EveryOp(TorchDispatchMode):
    """Also sees the ops that make a GPU's tensor out of none."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        composite = torch.DispatchKey.CompositeImplicitAutograd
        may_be_whole = torch.is_inference_mode_enabled() and op.namespace == "aten"
        if may_be_whole and op.has_kernel_for_dispatch_key(composite):  # inference mode does not split these
            with self:
                return op._op_dk(composite, *args, **kwargs or {})
        return _run(op, args, kwargs or {})


def _sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """CUDA picks its kernel by the real card's properties. The CPU's kernels stand in for all of them."""
    events["sdpa"] += 1
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    common = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    if query.shape[-1] != value.shape[-1]:
        return aten._scaled_dot_product_attention_math(query, key, value, enable_gqa=enable_gqa, **common)[0]
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **common)[0]


def _flex(query, key, value, *, score_mod, block_mask, scale, enable_gqa, return_aux):
    """Makes every score, and asks the kernel's own `mask_mod` and `score_mod` about it on the device."""
    events["flex"] += 1
    tables = [each for each in block_mask.as_tuple() if isinstance(each, torch.Tensor)]
    if {each.device for each in tables} != {query.device}:
        _refuse("flex_attention's block mask")
    assert query.dtype == key.dtype == value.dtype
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query.float() @ key.float().mT * scale
    indices = [
        torch.arange(size, device=query.device).view(size, *[1] * (3 - axis))
        for axis, size in enumerate(scores.shape)
    ]
    scores = score_mod(scores, *indices) if score_mod else scores
    visible = block_mask.mask_mod(*indices)
    scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    output = (scores.softmax(-1) * visible).to(value.dtype) @ value
    return output, AuxOutput(lse=scores.logsumexp(-1) if return_aux.lse else None)


def _without_the_compiler():
    """torch.compile cannot trace these tensors, so what the engine compiles runs as it is written."""
    flex_attention.flex_attention = _flex
    as_if_traced = patch("torch.compiler.is_compiling", lambda: True)(flex_attention._attend)
    flex_attention._compiled = lambda backend: as_if_traced
    torch.compile = lambda function, **_: function


def _describe_the_cards():
    card = SimpleNamespace(name="simulated", total_memory=MEMORY_BYTES, major=9, minor=0)
    answers = {
        "is_available": True,
        "device_count": NUM_GPUS,
        "current_device": 0,
        "get_device_properties": card,
        "get_device_capability": (card.major, card.minor),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
    } | dict.fromkeys(["_lazy_init", "empty_cache", "get_rng_state", "set_rng_state"])
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.memory_allocated = torch.cuda.memory_reserved = memory_allocated
    torch.cuda.mem_get_info = lambda device=None: (MEMORY_BYTES - memory_allocated(device), MEMORY_BYTES)
    torch.cuda.synchronize = lambda device=None: events.update(["waits"])
    torch.Tensor.pin_memory = torch.Tensor.clone


def _enter():
    torch.autograd.set_multithreading_enabled(False)
    torch._C._set_only_lift_cpu_tensors(True)
    _EveryOp().__enter__()


def install():
    torch.utils.checkpoint._enable_checkpoint_early_stop = False  # it works by an exception
    torch._C._ensureCUDADeviceGuardSet()
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(BACKEND)
    _describe_the_cards()
    _without_the_compiler()
    logging.getLogger("arctic_core").addHandler(_Complaints(logging.WARNING))
    compute_thread().submit(_enter).result()
    gc.freeze()  # each sleep collects garbage, which would go through all the libraries' objects


class _Complaints(logging.Handler):
    def emit(self, record):
        _faults.append(f"The engine logged: {record.getMessage()}")


def checked(function, *arguments):
    """Fails if devices were mixed, though the exception was caught, or if the engine warned of a fallback."""
    _faults.clear()
    try:
        return function(*arguments)
    finally:
        assert not _faults, _faults[:5]
