"""All that the adapter takes from SkyRL's private side, under public names."""

from collections.abc import Collection, Iterable
from typing import Any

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
