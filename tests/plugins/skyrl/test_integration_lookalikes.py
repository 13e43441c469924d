"""A program shaped like SkyRL's `integrations/arctic_rl` gets our trainer, or is refused."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from skyrl.train.config import TrainerConfig, make_config
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils import utils

from arctic_core import ConfigError
from arctic_plugins.legacy.client import create_client
from arctic_plugins.legacy.config import LegacyConfig
from arctic_plugins.skyrl.trainer import ArcticTrainer


@dataclass
class OwnKeys:
    optimizer_betas: tuple = (0.9, 0.999)
    vllm_config: dict | None = None
    lr_warmup_ratio: float = 0.0
    lr_scheduler_type: str = "constant"


@dataclass
class WithOwnKeys(TrainerConfig):
    arctic_rl: OwnKeys = field(default_factory=OwnKeys)


def connect(model, state=None):
    return create_client(LegacyConfig(model_name=model, training_gpus=1, log_prob_gpus=1), state)


@pytest.fixture
def experiment_class():
    """In a module of its own, so that only frames in there have the integration's names."""
    source = """
class ArcticPPOTrainer(RayPPOTrainer):
    def build_models(self): ...

class ArcticRLExp(BasePPOExp):
    def __init__(this, renamed):
        this.client = connect(renamed.trainer.policy.model.path)

    def get_trainer(self, **keywords):
        return ArcticPPOTrainer(**keywords)
"""
    scope = {"__name__": "fork", "RayPPOTrainer": RayPPOTrainer, "BasePPOExp": BasePPOExp, "connect": connect}
    exec(source, scope)
    return scope["ArcticRLExp"], scope["ArcticPPOTrainer"]


@pytest.fixture
def cfg(overrides, monkeypatch):
    monkeypatch.setattr(utils, "peer_access_supported", utils.peer_access_supported)
    return make_config(trainer_cls=WithOwnKeys).from_cli_overrides(overrides("data.dataloader.num_workers=0"))


def test_it_is_recognised_under_other_names_and_through_a_helper(experiment_class, cfg):
    experiment = experiment_class[0](cfg)
    try:
        parts = dict.fromkeys(("tracker", "tokenizer", "inference_engine_client"))
        parts |= {"cfg": cfg, "train_dataset": Rows(range(8))}
        generator = SimpleNamespace(_scoring_pool=ThreadPoolExecutor(), generate=None)
        assert isinstance(experiment.get_trainer(generator=generator, **parts), ArcticTrainer)
        with pytest.raises(ConfigError, match="has no _scoring_pool"):
            experiment.get_trainer(generator=SimpleNamespace(), **parts)
        with pytest.raises(ConfigError, match="its own trainer is running"):
            asyncio.run(experiment.client.fwd_bwd({}))
    finally:
        experiment.client.shutdown()


class Rows(list):
    collate_fn = list


def test_a_trainer_of_the_users_own_is_not_silently_replaced(experiment_class, cfg):
    experiment, trainer = experiment_class

    class Mine(experiment):
        def get_trainer(self, **keywords): ...

    with pytest.raises(ConfigError, match=r"gets its trainer from .*Mine\.get_trainer"):
        Mine(cfg)
    trainer.postprocess_generator_output = lambda *_: None
    with pytest.raises(ConfigError, match="also has postprocess_generator_output"):
        experiment(cfg)


def test_attaching_outside_the_experiment_is_refused(cfg, client):
    with pytest.raises(ConfigError, match="outside its experiment"):
        connect(cfg.trainer.policy.model.path, client.get_server_state())
