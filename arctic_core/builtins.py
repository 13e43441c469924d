"""The built-in backends and losses, registered as a third party's would be."""

from arctic_core.losses import CrossEntropyLoss, LinearLoss, Loss, PPOLoss
from arctic_core.plugins import Backend, hookimpl
from arctic_core.transports.http.transport import HttpTransport
from arctic_core.transports.inprocess import InProcessTransport
from arctic_core.transports.ray import RayTransport


@hookimpl
def arctic_rl_backends() -> list[Backend]:
    return [
        Backend("onprem", {"inprocess": InProcessTransport, "ray": RayTransport, "http": HttpTransport}),
        Backend("cortex", HttpTransport),
    ]


@hookimpl
def arctic_rl_losses() -> list[type[Loss]]:
    return [CrossEntropyLoss, LinearLoss, PPOLoss]
