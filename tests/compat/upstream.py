"""What the adapters rely on in verl and SkyRL. `python -m tests.compat.upstream verl` rewrites the pins."""

import ast
import inspect
import pkgutil
import sys
import warnings
from importlib import import_module
from pathlib import Path

import arctic_plugins

PLUGINS = Path(arctic_plugins.__file__).parent
PACKAGES = {"verl": ("verl",), "skyrl": ("skyrl", "tinker", "legacy")}
UPSTREAM = {"verl": ("verl", "transfer_queue"), "skyrl": ("skyrl", "skyrl_gym")}
# Our classes that take the place of theirs without inheriting from them.
STAND_INS = {
    "ArcticSFTWorker": "verl.workers.engine_workers:TrainingWorker",
    "ArcticSFTDispatch": "skyrl.backends.skyrl_train.workers.worker_dispatch:WorkerDispatch",
    "ArcticWorker": "verl.workers.engine_workers:ActorRolloutRefWorker",
    "CriticWorker": "verl.workers.engine_workers:TrainingWorker",
    "ArcticDispatch": "skyrl.backends.skyrl_train.workers.worker_dispatch:WorkerDispatch",
}
# Reached through objects, which no scan of the source can follow.
INDIRECT = {
    "verl": [
        "verl.experimental.reward_loop:RewardLoopWorker._preprocess_reward_inputs",
        "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer._wait_for_next_poll",
        "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer.sample",
        "verl.single_controller.base:Worker._register_dispatch_collect_info",
        "verl.workers.rollout.llm_server:LLMServerClient.generate",
        "verl.workers.rollout.llm_server:LLMServerManager.get_replicas",
        "verl.workers.rollout.replica:TokenOutput",
        "verl.single_controller.base:Worker._query_dispatch_info",
        "verl.trainer.sft_trainer:log_gpu_memory_usage",
        "verl.trainer.sft_trainer_ray:run_sft",
        "verl.utils.distributed:initialize_global_process_group",
    ],
    "skyrl": [
        "skyrl.train.config:SkyRLTrainConfig.from_cli_overrides",
        "skyrl.train.sft_trainer:SFTTrainer._dp_size",
        "skyrl.train.sft_trainer:SFTTrainer._validate_batch_parallelism",
    ],
}
# Private attributes and keys, which have no signature, each with a module whose source must have it.
PRIVATE_DATA = {
    "verl": {
        "__do_sample__": "verl.trainer.ppo.v1.agent_loop_tq",
        "__ray_actor_class__": "ray.actor",
        "__rollout_n__": "verl.trainer.ppo.v1.agent_loop_tq",
        "_server_address": "verl.workers.rollout.llm_server",
        "_server_handle": "verl.workers.rollout.llm_server",
    },
    "skyrl": {
        "_checkpoint_dataloader_state": "skyrl.train.sft_trainer",
        "_num_training_gpus": "skyrl.train.sft_trainer",
        "_function": "ray.remote_function",
        "_remote": "ray.actor",
        "_num_yielded": "torchdata.stateful_dataloader.stateful_dataloader",
    },
}
# From code that no release has: verl's remote-backend trainer, and SkyRL's merged integration.
UNRELEASED = {"_backend", "_scoring_pool"}


def pin_file(framework):
    return Path(__file__).with_name(f"{framework}_pins.txt")


def pins(framework):
    return dict(line.partition(" ")[::2] for line in pin_file(framework).read_text().splitlines())


def _resolve(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return pkgutil.resolve_name(name)
        except AttributeError:  # a submodule that its package does not import
            return pkgutil.resolve_name(name.replace(":", "."))


def describe(name):
    """A function's parameters, or only the kind of anything else."""
    try:
        found = _resolve(name)
    except (ImportError, AttributeError):
        return "missing"
    if not inspect.isroutine(found):
        return "class" if inspect.isclass(found) else "value"
    parameters = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(found).parameters.values()
        if each.name != "_ray_trace_ctx"  # Ray adds it to whichever classes have become actors so far
    ]
    text = str(inspect.Signature(parameters)).replace("Ellipsis", "...")
    return "async " * inspect.iscoroutinefunction(found) + text


def imported_names(tree, upstream):
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in upstream:
            imported |= {each.asname or each.name: f"{node.module}:{each.name}" for each in node.names}
        elif isinstance(node, ast.Import):
            imported |= {
                each.asname or each.name: f"{each.name}:" for each in node.names if each.name in upstream
            }
    return imported


def _named_in(tree, upstream):
    imported = imported_names(tree, upstream)
    yield from (name for name in imported.values() if not name.endswith(":"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (owner := imported.get(getattr(node.value, "id", None))):
            yield f"{owner}.{node.attr}".replace(":.", ":")


def modules(framework):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        files = [
            file for package in PACKAGES[framework] for file in sorted((PLUGINS / package).rglob("*.py"))
        ]
        names = (".".join(file.relative_to(PLUGINS.parent).with_suffix("").parts) for file in files)
        return list(map(import_module, names))


def classes(module):
    """Each of the module's classes, as its own part and the framework's part of its bases."""
    upstream = tuple(name for names in UPSTREAM.values() for name in names)
    for own in vars(module).values():
        if inspect.isclass(own) and own.__module__ == module.__name__:
            bases = [
                *own.__mro__,
                *([_resolve(STAND_INS[own.__name__])] if own.__name__ in STAND_INS else []),
            ]
            ours = [each for each in bases if each.__module__.startswith("arctic_plugins")]
            yield ours, [each for each in bases if each.__module__.startswith(upstream)]


def _overridden_in(module):
    for ours, theirs in classes(module):
        for name in (name for own in ours for name, value in vars(own).items() if inspect.isfunction(value)):
            if owner := next((each for each in theirs if name in vars(each)), None):
                yield f"{owner.__module__}:{owner.__name__}.{name}"


def relied_on(framework):
    names = set(INDIRECT[framework])
    for module in modules(framework):
        names.update(_named_in(ast.parse(inspect.getsource(module)), UPSTREAM[framework]))
        names.update(_overridden_in(module))
    # These come with verl's own remote-backend trainer, which no release has.
    return {name for name in names if "RemoteBackend" not in name}


def changes(framework):
    return [
        f"{name} was {pinned}, and is now {found}"
        for name, pinned in pins(framework).items()
        if (found := describe(name)) != pinned
    ]


if __name__ == "__main__":
    lines = (f"{name} {describe(name)}\n" for name in sorted(relied_on(sys.argv[1])))
    pin_file(sys.argv[1]).write_text("".join(lines))
