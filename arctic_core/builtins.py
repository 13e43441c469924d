"""The built-in backends, losses and commands, registered as a third party's would be."""

from arctic_core.cli import run, serve
from arctic_core.losses import CrossEntropyLoss, LinearEntropyLoss, LinearLoss, Loss, PPOLoss
from arctic_core.plugins import Backend, Command, hookimpl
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
    return [CrossEntropyLoss, LinearEntropyLoss, LinearLoss, PPOLoss]


@hookimpl
def arctic_rl_commands() -> list[Command]:
    return [
        Command("run", "print a recipe's stock framework command, and run it", run.add_arguments, run.run),
        Command(
            "serve", "run our engine behind Cortex Training's REST API", serve.add_arguments, serve.serve
        ),
    ]
