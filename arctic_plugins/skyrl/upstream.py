"""All that the adapter takes from SkyRL's private side, under public names."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from ray.actor import ActorClass, ActorMethod
from ray.remote_function import RemoteFunction
from skyrl.train.dataset import PromptDataset
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.generators.skyrl_gym_generator import SkyRLGymGenerator
from skyrl.train.trainer import RayPPOTrainer

from arctic_plugins.adapter import remote_backend

# The private methods below that do not call the next class's, and so would hide a user's override.
INFERENCE_METHOD, SETUP_METHOD = "_get_new_inference_client", "_setup_trainer"
TRAINER_METHODS = ("_execute_forward_pass", "_cleanup_old_checkpoints")


class ExperimentHooks(BasePPOExp):
    def _get_new_inference_client(self) -> Any:
        return self.start_backend()

    def _setup_trainer(self) -> Any:
        return self.build_trainer()

    def run(self) -> None:
        """`check_trainer` sees what the outermost override returns."""
        set_up = self._setup_trainer
        self._setup_trainer = lambda: self.check_trainer(set_up())  # type: ignore[method-assign]
        super().run()


class TrainerHooks(RayPPOTrainer):
    def _execute_forward_pass(self, model: str, data_fwd_pass: Any, *_: Any, **__: Any) -> Any:
        return self.compute_logprobs(model, data_fwd_pass)

    def _cleanup_old_checkpoints(self) -> None:
        """SkyRL would remove whole folders by their names. `RunCheckpoints` prunes instead."""


class GeneratorHooks(SkyRLGymGenerator):
    def _post_process_agent_loop_output(self, agent_loop_output: Any, *arguments: Any) -> Any:
        self.repair_last_token(agent_loop_output)
        return super()._post_process_agent_loop_output(agent_loop_output, *arguments)


class DatasetHooks(PromptDataset):
    def _read_files_and_tokenize(self) -> None:
        self.load_rows()


def forget_finished_epoch(loader: Any) -> None:
    """A data loader that was restored at the end of an epoch would yield nothing for the next."""
    if loader.next_iter_state and loader.next_iter_state.get("_num_yielded") == len(loader):
        loader.next_iter_state = None


def refuse_overrides(classes: Iterable[type], ours: type, names: Collection[str], remedy: str) -> None:
    """Refuses each of these methods that the classes define, apart from `ours` and its bases."""
    users = [kind for kind in classes if kind not in ours.__mro__]
    remote_backend.refuse(
        [f"{kind.__name__}.{name} ({remedy})" for kind in users for name in names if name in vars(kind)]
    )


def mix_in(ours: type, instance: Any, replaced: Collection[str] = ()) -> None:
    """Puts `ours` before the instance's class, whose methods still take effect, but for the `replaced`.

    A user's hook returns a finished object of a class that it names itself, so the class changes afterwards.
    """
    theirs = type(instance)
    if not issubclass(theirs, ours):
        refuse_overrides(theirs.__mro__, ours, replaced, "remove it: the backend does that work")
        instance.__class__ = ours if issubclass(ours, theirs) else type(theirs.__name__, (ours, theirs), {})


@contextmanager
def ray_calls_seen_by(run_task: Callable[..., Any], call_actor: Callable[..., None]) -> Iterator[None]:
    """Each sees a `.remote()` before Ray does. A task for which `run_task` returns None goes on to Ray."""
    submit: Any = RemoteFunction._remote

    def of_task(task: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        own = run_task(task._function, args or (), kwargs or {}, options.get("runtime_env") or {})
        return own or submit(task, args=args, kwargs=kwargs, **options)

    def of_actor(call: Any) -> Any:
        def seen(actor: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
            call_actor(args or (), kwargs or {})
            return call(actor, args=args, kwargs=kwargs, **options)

        return seen

    with (
        patch.object(RemoteFunction, "_remote", of_task),
        patch.object(ActorClass, "_remote", of_actor(ActorClass._remote)),
        patch.object(ActorMethod, "_remote", of_actor(ActorMethod._remote)),
    ):
        yield


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def users_subclasses(kind: type) -> set[type]:
    """At any depth, without those that SkyRL and Ray derive."""
    direct: list[type] = kind.__subclasses__()
    own = {each for each in direct if package_of(each) not in ("skyrl", "ray")}
    return own.union(*map(users_subclasses, direct))
