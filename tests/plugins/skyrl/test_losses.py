"""Our gradient against SkyRL's own worker, run on the naive reference model."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry
from skyrl.backends.skyrl_train.workers import worker_utils
from skyrl.backends.skyrl_train.workers.worker import PolicyWorkerBase
from skyrl.train.dataset.preprocess import convert_prompts_responses_to_batch_tensors
from skyrl.train.trainer import RayPPOTrainer

from arctic_plugins.adapter.policy import Policy
from arctic_plugins.skyrl.dispatch import ArcticDispatch
from arctic_plugins.skyrl.loss import PolicyLoss
from arctic_plugins.skyrl.overrides import parse_overrides
from tests.plugins.skyrl import environments  # noqa: F401
from tests.support import reference

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")

REDUCTIONS = ["token_mean", "token_mean_legacy", "sequence_mean", "seq_mean_token_sum_norm", "prompt_mean"]
TEMPERATURE = 0.8
FULL = {"kl_loss_coef": 0.1, "use_entropy_loss": True, "entropy_loss_coef": 0.05, "eps_clip_high": 0.28}


def naive_columns(function, model, batch_or_rows, width):
    sequences, attention_mask = batch_or_rows
    rows = [
        function(model, ids[real.bool()].tolist(), TEMPERATURE)
        for ids, real in zip(sequences, attention_mask, strict=True)
    ]
    return torch.stack([torch.cat([torch.zeros(width), row])[-width:] for row in rows])


def make_batch(model, cfg):
    """Two groups, with observation tokens, a row that is masked whole and one without an advantage."""
    rng = np.random.default_rng(0)
    prompts = [prompt for length in (9, 2) for prompt in [reference.tokens(rng, length)] * 4]
    responses = [reference.tokens(rng, length) for length in (1, 3, 12, 7, 20, 5, 6, 1)]
    masks = [[1] * len(row) for row in responses]
    masks[4][5:9], masks[7] = [0] * 4, [0]
    rewards = [[0.0] * len(row) for row in responses]
    sequences, real, response_mask, _, loss_mask, *_ = convert_prompts_responses_to_batch_tensors(
        0, prompts, responses, rewards, masks
    )
    with torch.no_grad():
        current = naive_columns(reference.logprobs, model, (sequences, real), 20)

    def noise(scale):
        return torch.tensor(rng.normal(0, scale, current.shape), dtype=torch.float32) * response_mask

    batch = TrainingInputBatch(
        {
            "sequences": sequences,
            "attention_mask": real,
            "response_mask": response_mask,
            "loss_mask": loss_mask,
        }
        | {"action_log_probs": current + noise(0.8), "rollout_logprobs": current + noise(0.8)}
        | {
            "base_action_log_probs": current + noise(1.5),
            "advantages": noise(30) * (torch.arange(8) != 2)[:, None],
        }
    )
    batch.metadata = {"response_length": 20}
    return RayPPOTrainer._normalize_advantages(SimpleNamespace(cfg=cfg), batch, [(0, 8)], [(0, 4), (4, 8)])


def skyrl_backward(model, cfg, batch, monkeypatch):
    def forward(sequences, width, attention_mask, **_):
        logprobs, entropy = (
            naive_columns(function, model, (sequences, attention_mask), width)
            for function in (reference.logprobs, reference.entropies)
        )
        return logprobs, {"entropy": torch.nn.functional.pad(entropy, (0, 1))}

    forward.train = lambda: None
    worker = SimpleNamespace(
        cfg=cfg.trainer,
        model=forward,
        optimizer=None,
        policy_loss_fn=PolicyLossRegistry.get(cfg.trainer.algorithm.policy_loss_type),
        mesh_rank=SimpleNamespace(dp_size=1),
        strategy=SimpleNamespace(backward=lambda loss, *_: loss.backward()),
        scheduler=SimpleNamespace(get_last_lr=lambda: [0.0]),
    )
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    torch.manual_seed(cfg.trainer.seed)
    metrics = defaultdict(list)
    sizes = cfg.trainer.micro_train_batch_size_per_gpu, cfg.trainer.max_tokens_per_microbatch
    for part in worker_utils.get_microbatch_iterator(batch, *sizes):
        experience = worker_utils.BaseBatchIterator.batch_to_experience(part)
        found = PolicyWorkerBase._forward_backward_micro(worker, experience, len(part) / len(batch))
        for name in found.keys() - {"loss_fn_outputs", "lr", "policy_lr"}:
            metrics[name].append(found[name])
    monkeypatch.undo()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    return worker_utils.reduce_metrics(metrics, sum_loss_metrics=True), gradient


@pytest.fixture
def compare(tiny_model, make_client, monkeypatch):
    def check(algorithm, *changes, **backend):
        settings = {"temperature": TEMPERATURE, "max_seq_len": 50} | algorithm
        cfg = parse_overrides(
            [*(f"trainer.algorithm.{key}={value}" for key, value in settings.items()), *changes]
        )
        model, client = reference.load(tiny_model()), make_client(sampling_gpus=0, **backend)
        batch = make_batch(model, cfg)
        metrics = PolicyLoss(cfg.trainer).backward(Policy(client), batch)
        expected, gradient = skyrl_backward(model, cfg, batch, monkeypatch)
        reference.assert_same_gradient(reference.take_gradient(client), gradient)
        estimated = {"policy_entropy": metrics["policy_entropy"]} if "cortex" in backend else {}
        assert metrics == pytest.approx(expected | estimated, rel=2e-4, abs=1e-5)

    return check


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("loss", sorted(PolicyLossRegistry.list_available()))
def test_every_loss_and_reduction(loss, reduction, compare):
    algorithm = FULL | {"policy_loss_type": loss, "loss_reduction": reduction}
    compare(algorithm, "trainer.micro_train_batch_size_per_gpu=2")


@pytest.mark.parametrize(
    "algorithm",
    [
        *({"kl_estimator_type": kind} for kind in ("k1", "k2", "abs")),
        {"use_kl_loss": False, "use_entropy_loss": False},
        {"policy_loss_type": "regular", "off_policy_correction.tis_ratio_type": "token"},
        {"policy_loss_type": "gspo", "off_policy_correction.tis_ratio_type": "sequence"},
        {"policy_loss_type": "cispo", "cispo.cispo_anchor": "rollout"},
    ],
    ids=str,
)
def test_kl_and_off_policy_correction_on_micro_batches_by_tokens(algorithm, compare):
    compare(FULL | algorithm, "trainer.max_tokens_per_microbatch=40")


def test_over_http(compare, server, quick_polls):
    compare(FULL | {"use_entropy_loss": "cortex" not in server.settings()}, **server.settings())


def test_log_probs_are_laid_out_as_skyrl_reads_them(tiny_model, make_client):
    cfg, model = (
        parse_overrides([f"trainer.algorithm.temperature={TEMPERATURE}"]),
        reference.load(tiny_model()),
    )
    client, batch = make_client(), make_batch(model, cfg)
    found = ArcticDispatch(cfg, Policy(client), client, float).log_probs("policy", batch)
    expected = naive_columns(reference.logprobs, model, (batch["sequences"], batch["attention_mask"]), 20)
    torch.testing.assert_close(found, expected * batch["response_mask"], atol=1e-4, rtol=0)
