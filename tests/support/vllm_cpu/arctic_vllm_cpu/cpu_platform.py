import os
from importlib.metadata import version
from unittest import mock

import torch
from packaging.version import Version
from vllm.platforms.cpu import CpuPlatform

os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", TORCHDYNAMO_DISABLE="1")
if Version(version("vllm")) < Version("0.36"):  # their second runner needs Triton
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"


class Platform(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        # vLLM looks at a model's class in a process of its own to keep CUDA unstarted, which doubles a start.
        registry._run_in_subprocess = lambda function: function()

    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda _: None

    @classmethod
    def check_and_update_config(cls, config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # the standalone runner does not use it
            super().check_and_update_config(config)
        config.parallel_config.worker_cls = "arctic_vllm_cpu.worker.Worker"
        config.compilation_config.custom_ops = ["none"]
        if hasattr(config.kernel_config, "enable_jit_warmup"):
            config.kernel_config.enable_jit_warmup = False
