"""The built-in backends, losses, sampler and commands, registered as a third party's would be."""

from functools import partial
from typing import Any

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.losses import CrossEntropyLoss, LinearLoss, LinearOutputsLoss, Loss, PPOLoss
from arctic_core.api.sampler_engine import SamplerEngine
from arctic_core.cli import doctor, inventory, job_commands, run, serve
from arctic_core.plugins import Backend, Command, Sampler, hookimpl
from arctic_core.transports.http.transport import HttpTransport
from arctic_core.transports.inprocess.transport import InProcessTransport
from arctic_core.transports.ray.transport import RayTransport


@hookimpl
def arctic_rl_backends() -> list[Backend]:
    return [
        Backend("onprem", {"inprocess": InProcessTransport, "ray": RayTransport, "http": HttpTransport}),
        Backend("cortex", HttpTransport),
    ]


@hookimpl
def arctic_rl_losses() -> list[type[Loss]]:
    return [CrossEntropyLoss, LinearOutputsLoss, LinearLoss, PPOLoss]


def _create_sampler(function: str, config: ArcticRLClientConfig, device: Any) -> SamplerEngine:
    from arctic_core.engine.vllm import choice

    sampler: SamplerEngine = getattr(choice, function)(config, device)
    return sampler


@hookimpl
def arctic_rl_samplers() -> list[Sampler]:
    return [Sampler(name, partial(_create_sampler, f"{name}_sampler")) for name in ("arctic", "auto", "vllm")]


@hookimpl
def arctic_rl_commands() -> list[Command]:
    return [
        Command("run", "run a recipe", run.add_arguments, run.run),
        Command(
            "serve", "run our engine behind Cortex Training's REST API", serve.add_arguments, serve.serve
        ),
        Command(
            "doctor", "check the installation, a recipe and its backend", doctor.add_arguments, doctor.doctor
        ),
        Command(
            "plugins", "list what the installed plugins provide", inventory.add_arguments, inventory.show
        ),
        *job_commands.COMMANDS,
    ]
