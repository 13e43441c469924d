from importlib import import_module
from importlib.util import find_spec

import torch
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from arctic_vllm_cpu import kernels

# Where one version or another looks its kernels up.
for module in filter(
    find_spec, ("vllm._cpu_ops", "vllm._custom_ops", "vllm.model_executor.layers.fused_moe.experts.cpu_moe")
):
    for name, function in vars(kernels).items():
        if name.endswith("_cpu") or name.startswith("cpu_"):
            setattr(import_module(module), name, function)
torch.ops._C.compute_slot_mapping_kernel_impl = kernels.compute_slot_mapping_kernel_impl
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch


class Worker(CPUWorker):
    pass
