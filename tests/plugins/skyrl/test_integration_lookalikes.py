"""A program shaped like SkyRL's `integrations/arctic_rl` gets our trainer, or is refused."""

import asyncio
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from skyrl.train.config import TrainerConfig, make_config
from skyrl.train.utils import utils

from arctic_core import ArcticRLClient, ConfigError, LossError
from arctic_plugins.skyrl.trainer import ArcticTrainer
from tests.plugins.skyrl import integration_stand_in as stand_in


@dataclass
class OwnKeys:
    optimizer_betas: tuple = (0.9, 0.999)
    vllm_config: dict | None = None
    lr_warmup_ratio: float = 0.0
    lr_scheduler_type: str = "constant"


@dataclass
class WithOwnKeys(TrainerConfig):
    arctic_rl: OwnKeys = field(default_factory=OwnKeys)


@pytest.fixture
def config_with(overrides, monkeypatch):
    monkeypatch.setattr(utils, "peer_access_supported", utils.peer_access_supported)

    def parse(*changes, **options):
        arguments = overrides("data.dataloader.num_workers=0", *changes, **options)
        return make_config(trainer_cls=WithOwnKeys).from_cli_overrides(arguments)

    return parse


@pytest.fixture
def start(config_with):
    started = []

    def build(*changes, **options):
        started.append(stand_in.ArcticRLExp(config_with(*changes, **options)))
        return started[-1]

    yield build
    for experiment in started:
        experiment.client.shutdown()


def test_it_is_recognised_under_other_names_and_through_a_helper(start):
    experiment = start()
    assert isinstance(experiment._setup_trainer(), ArcticTrainer)
    with pytest.raises(ConfigError, match="has no _scoring_pool"):
        experiment.get_trainer(cfg=experiment.cfg, generator=SimpleNamespace())
    with pytest.raises(ConfigError, match="its own trainer is running"):
        asyncio.run(experiment.client.fwd_bwd({}))


def test_it_trains_on_its_config_resumes_and_exports(start, tmp_path, monkeypatch):
    steps, betas, step = [], set(), ArcticRLClient.step

    def recorded(client, lr):
        steps.append(lr)
        betas.add(client.config.optimizer.betas)
        return step(client, lr)

    monkeypatch.setattr(ArcticRLClient, "step", recorded)
    common = [
        *("trainer.policy_mini_batch_size=2", "trainer.policy.model.lora.rank=4", "trainer.epochs=1"),
        *("trainer.arctic_rl.lr_warmup_ratio=0.5", "trainer.arctic_rl.lr_scheduler_type=cosine"),
        *(
            "trainer.arctic_rl.optimizer_betas=[0.5,0.6]",
            "trainer.ckpt_interval=1",
            "trainer.hf_save_interval=2",
        ),
    ]
    start(*common).run()
    assert steps == pytest.approx([0, 5e-4, 1e-3, 5e-4])
    assert betas == {(0.5, 0.6)}
    adapter = load_file(tmp_path / "exports/global_step_2/policy/adapter_model.safetensors")
    assert all(weight.any() for weight in adapter.values())

    start(*common, "trainer.resume_mode=from_path", f"trainer.resume_path={tmp_path}/run/global_step_1").run()
    assert steps[4:] == steps[2:4]


def test_a_failed_reward_is_not_a_zero(start):
    with pytest.raises(LossError, match="rewards failed, the first with ZeroDivisionError"):
        start(failing_rows=range(1, 8)).run()


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ("generator.max_turns=2", r"generator\.max_turns=2 \(use 1\)"),
        ("trainer.algorithm.policy_loss_type=rollout_is", "a loss .* that needs the sampler's log-probs"),
        ("trainer.ref.model.path=other", r"trainer\.ref\.model\.path"),
    ],
)
def test_a_setting_that_its_generator_drops_points_to_our_entry_point(change, lost, start):
    with pytest.raises(
        ConfigError, match=rf"drops {lost}\. trainer.override_entrypoint=arctic_plugins.skyrl"
    ):
        start(change)


def test_a_trainer_of_the_users_own_is_not_silently_replaced(config_with, monkeypatch):
    class Mine(stand_in.ArcticRLExp):
        def get_trainer(self, **keywords): ...

    with pytest.raises(ConfigError, match=r"gets its trainer from .*Mine\.get_trainer"):
        Mine(config_with())
    monkeypatch.setattr(stand_in.ArcticPPOTrainer, "postprocess_generator_output", lambda *_: None)
    with pytest.raises(ConfigError, match="also has postprocess_generator_output"):
        stand_in.ArcticRLExp(config_with())


def test_attaching_outside_the_experiment_is_refused(config_with, client):
    cfg = config_with()
    with pytest.raises(ConfigError, match="outside its experiment"):
        stand_in.connect(cfg.trainer.policy.model.path, client.get_server_state())
