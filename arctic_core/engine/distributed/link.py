"""A line for tensors between two workers on different devices: NCCL between GPUs, and gloo between CPUs."""

import ipaddress
import os
import socket
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

SENDER, RECEIVER = 0, 1


def open_store(host: str) -> tuple[Any, tuple[str, int]]:
    """Where processes find each other, and its address. torch by itself would listen on every address."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, (host, port)


class Link:
    """Both ends create it at the same time. It is apart from the process group of either's own job."""

    def __init__(self, store: Any, host: str, end: int, device: torch.device) -> None:
        if ipaddress.ip_address(host).is_loopback:
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, socket.if_indextoname(1))
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        self._group = backend(store, end, 2)
        # NCCL connects at its first transfer, and waits for the other end with no deadline.
        self.transfer(torch.zeros(1, device=device)).wait()

    def transfer(self, tensor: Tensor) -> Any:
        """Starts to copy the sender's tensor into the receiver's. Wait for the result."""
        return self._group.broadcast(tensor, SENDER)

    def abort(self) -> None:
        self._group.abort()
