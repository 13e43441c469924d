import torch
import torch.distributed as dist

from arctic_core.transports.ray.device_transfer import DeviceTransfer


class TransferOnCpus(DeviceTransfer):
    """The transfer between GPUs, with gloo for NCCL and a mapped file for CUDA IPC.

    The trainer's first rank stands on the sampler's device, and the others elsewhere.
    """

    def own_device(self):
        return torch.device("cpu"), dist.get_rank() if dist.is_initialized() else 0
