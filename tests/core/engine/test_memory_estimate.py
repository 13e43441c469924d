"""The estimate from a config alone, against the tensors of real workers."""

import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from arctic_core import ArcticRLClientConfig, CrossEntropyLoss, Role
from arctic_core.engine.memory_estimate import Device, footprint, model_shape
from arctic_core.engine.sampler import Sampler
from arctic_core.engine.scorer import Scorer
from arctic_core.engine.trainer import Trainer
from tests.support import reference
from tests.support.tiny_models import GROUPED, PLAIN, SHARING

CPU = torch.device("cpu")


def estimate(config, role, tmp_path):
    """From a folder that has no weights."""
    shutil.copy(f"{config.model_name}/config.json", tmp_path)
    return footprint(config.replace(model_name=tmp_path).jobs[role], Device.of(CPU))


def num_bytes(tensors):
    return sum(each.nbytes for each in tensors if each is not None and each.ndim)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora", [None, {"rank": 4}])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_what_a_trainer_holds(architecture, lora, dtype, tiny_model, tmp_path):
    config = ArcticRLClientConfig(model_name=tiny_model(architecture), dtype=dtype, lora=lora)
    trainer, loss = Trainer(config, CPU), CrossEntropyLoss()
    trainer.forward_backward(loss.batch(reference.grouped_samples()), loss, 1.0)
    trainer.step(None)
    weights = list(trainer.model.module.parameters())
    assert estimate(config, Role.TRAINING, tmp_path).held == {
        "weights": num_bytes(weights),
        "gradients": num_bytes(each.grad for each in weights),
        "optimizer": num_bytes(each for own in trainer._optimizer.state.values() for each in own.values()),
    }


@pytest.mark.parametrize("head", ["lm", "value"])
def test_a_models_weights_with_either_head(head, tiny_model, tmp_path):
    config = ArcticRLClientConfig(model_name=tiny_model(), head=head, sampling_gpus=0, log_prob_gpus=1)
    weights = num_bytes(Scorer(config, CPU).model.module.parameters())
    assert estimate(config, Role.LOG_PROB, tmp_path).held["weights"] == pytest.approx(weights, rel=0.005)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "deepseek_v3"])
def test_a_samplers_cache_holds_one_row(architecture, tiny_model, tmp_path):
    config = ArcticRLClientConfig(model_name=tiny_model(architecture), max_seq_len=100)
    row = 100 * Sampler(config, CPU).model.cache_bytes_per_token
    assert estimate(config, Role.SAMPLING, tmp_path).working["cache"] == pytest.approx(row / 0.8, abs=1)


@pytest.mark.parametrize("architecture", SHARING | PLAIN)
def test_every_architecture_has_a_shape(architecture, tiny_model):
    config = ArcticRLClientConfig(model_name=tiny_model(architecture))
    lora = {"rank": 2, "target_modules": ["in_proj"] if architecture == "mamba" else "all-linear"}
    whole, adapted = model_shape(config), model_shape(config.replace(lora=lora))
    assert whole.weights.total == adapted.weights.frozen == reference.load(config.model_name).num_parameters()
    assert 0 < adapted.weights.trained < whole.weights.trained
    assert (whole.num_layers, whole.widths.hidden) == (2, 32)


def test_an_adapter_on_routers_is_counted(tmp_path):
    sizes = GROUPED | {
        "vocab_size": 50,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    }
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **sizes)).save_pretrained(tmp_path)
    config = ArcticRLClientConfig(model_name=tmp_path, lora={"rank": 2})
    trained = Trainer(config, CPU).model.module.num_parameters(only_trainable=True)
    assert model_shape(config).weights.trained == trained
