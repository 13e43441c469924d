"""A platform plugin with which vLLM's CUDA wheel runs on a CPU, for tests. It needs the pinned version.

The scheduler, the prefix cache, the models, LoRA and the loading of weights are vLLM's own. Plain torch
stands in for the CPU kernels that the wheel lacks. `make vllm` installs it.
"""


def platform():
    return "arctic_vllm_cpu.cpu_platform.Platform"
