"""Each call that SkyRL's merged integration and the old verl adapter make on `arctic_platform.rl`."""

import asyncio
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from arctic_core import ConfigError, InputError, UnsupportedError
from arctic_plugins.legacy.aliases import ALIASES
from arctic_plugins.legacy.client import LegacyClient, create_client
from arctic_plugins.legacy.config import LegacyConfig
from tests.support import reference
from tests.support.processes import in_new_process
from tests.support.tiny_models import tiny_tokenizer

T = 0.6
P, R = 6, 7
ROWS = [([5, 6, 7], [8, 9, 10, 11, 0]), ([12, 13, 14, 15, 16, 17], [18])]
SCORING = {"post": ["compute_entropy_and_logprobs"], "loss_fn": None}
TRAINING = {"post": ["apply_temperature", "compute_entropy_and_logprobs"], "loss_fn": "verl_grpo"}
# The keywords of the integration's config, with a first moment that shows the gradient.
KEYWORDS = {
    "backend": "local",
    "comm_protocol": "http",
    "training_gpus": 1,
    "sampling_gpus": 1,
    "log_prob_gpus": 0,
    "log_prob_engine": "vllm",
    "colocate": False,
    "vllm_config": {
        "tensor_parallel_size": 1,
        "gpu_memory_utilization": 0.7,
        "max_model_len": 64,
        "max_num_seqs": 9,
    },
    "ds_config": {"bf16": {"enabled": True}, "gradient_clipping": 0.0, "zero_optimization": {"stage": 2}},
    "ds_worker_config": {"use_liger": True, "enable_gradient_checkpointing": True},
    "training_config": {
        "training_horizon": 1000,
        "optimizer": {"lr": 1e-3, "weight_decay": 0.01, "betas": [0.0, 0.95]},
        "lr_scheduler": {"type": "constant", "warmup_ratio": 0.0},
        "max_length": 64,
        "model_config": None,
    },
    "arctic_inference_config": None,
    "full_determinism": False,
    "seed": 42,
    "startup_timeout": 300.0,
    "server_logs": False,
}


def run(coroutine):
    """On a fresh event loop on a fresh thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


@pytest.fixture(params=["onprem", "cortex"])
def old_client(request, tiny_model, cortex_server, quick_polls, monkeypatch, tmp_path):
    if request.param == "cortex":
        monkeypatch.setenv("ARCTIC_RL_BACKEND", "cortex")
        monkeypatch.setenv("CORTEX_BASE_URL", cortex_server.url)
    client = create_client(LegacyConfig(model_name=tiny_model(), checkpoint_path=str(tmp_path), **KEYWORDS))
    assert len(cortex_server.board.active) == (request.param == "cortex")
    yield client
    assert client.shutdown() is None


def lay_out(per_row):
    """`[pad | prompt | response | pad]` from one whole row of values each."""
    padded = torch.zeros(len(ROWS), P + R)
    for index, ((prompt, response), values) in enumerate(zip(ROWS, per_row, strict=True)):
        padded[index, P - len(prompt) : P + len(response)] = torch.as_tensor(values)
    return padded


REAL = lay_out([1, 1]).long()
RESPONSE = REAL * (torch.arange(P + R) >= P)
IDS = lay_out([prompt + response for prompt, response in ROWS]).long()


def payload(processing, zorro=False, meta=(), **columns):
    batch = {
        "input_ids": IDS,
        "attention_mask": REAL,
        "prompts": IDS[:, :P],
        "position_ids": (REAL.cumsum(1) - 1) * REAL,
    }
    meta = {
        "temperature": T,
        "zorro_train_enable": zorro,
        "dp_size": 4,
        "calculate_entropy": True,
        **dict(meta),
    }
    return {"batch": batch | columns, "meta": meta, "processing": processing}


def naive_logprobs(model):
    return lay_out([reference.logprobs(model, prompt + response, T) for prompt, response in ROWS])


@pytest.mark.parametrize("zorro", [True, False])
def test_a_step_as_the_integration_takes_it(zorro, old_client, tiny_model):
    model = reference.load(tiny_model())
    expected = naive_logprobs(model)
    scored = run(old_client.fwd_no_grad(payload(SCORING, zorro), reference_model=False))
    old = scored["batch"]["logprobs"]
    torch.testing.assert_close(old, expected * RESPONSE if zorro else expected.roll(-1, 1), atol=1e-4, rtol=0)
    assert scored["batch"]["entropy"].shape == old.shape

    advantages = torch.tensor([[1.0], [-2.0]]) * RESPONSE
    columns = {
        "response_mask": RESPONSE,
        "loss_mask": RESPONSE,
        "advantages": advantages,
        "old_log_probs": old,
    }
    result = run(old_client.fwd_bwd(payload(TRAINING, zorro, {"batch_num_tokens": 6}, **columns)))
    assert result["avg_loss"] == result["metrics"]["loss"] == pytest.approx(-3 / 6, abs=1e-4)
    assert result["metrics"]["actor/ppo_kl"] == pytest.approx(0, abs=1e-4)
    gradient = reference.gradient_of(-(advantages * expected).sum() / 6, model)
    norm = torch.stack([tensor.norm() for tensor in gradient.values()]).norm().item()
    assert run(old_client.step())["metrics"] == pytest.approx({"grad_norm": norm, "last_lr": 1e-3}, rel=1e-4)
    reference.assert_same_gradient(reference.last_gradient(old_client._client), gradient)
    assert run(old_client.save_checkpoint()).keys() == {"job_id", "path", "hf_path", "global_step"}


@pytest.mark.parametrize(
    "mode", ["token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm", "seq-mean-token-mean"]
)
@pytest.mark.verl
def test_an_update_as_the_old_verl_adapter_sends_it(mode, old_client, tiny_model):
    from verl.trainer.ppo.core_algos import agg_loss, kl_penalty

    model, generator = reference.load(tiny_model()), torch.Generator().manual_seed(0)
    logprobs = naive_logprobs(model)
    old, ref, advantages, weights = (torch.randn(2, P + R, generator=generator) for _ in range(4))
    old, ref, weights = old + logprobs.detach(), ref + logprobs.detach(), weights.abs()
    ratio = (logprobs - old).exp()
    clipped = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.9, 1.3))
    terms = torch.where(advantages < 0, clipped.minimum(-advantages * 2), clipped) * weights
    loss = agg_loss(
        terms + 0.1 * kl_penalty(logprobs, ref, "low_var_kl"), RESPONSE, mode, global_batch_size=4
    )
    actor = {"clip_ratio_low": 0.1, "clip_ratio_high": 0.3, "clip_ratio_c": 2, "loss_agg_mode": mode}
    meta = {"actor_config": actor | {"use_kl_loss": True, "kl_loss_coef": 0.1}, "global_batch_size": 4}
    columns = {"old_log_probs": old, "ref_log_prob": ref, "advantages": advantages, "response_mask": RESPONSE}
    request = payload(
        TRAINING,
        meta=meta | {"batch_num_tokens": RESPONSE.sum()},
        **columns,
        rollout_is_weights=weights[:, P:],
    )
    assert run(old_client.fwd_bwd(request))["metrics"]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    run(old_client.step())
    reference.assert_same_gradient(
        reference.last_gradient(old_client._client), reference.gradient_of(loss, model)
    )


def test_generation_and_the_calls_around_a_sync(old_client):
    params = {
        "min_tokens": 1,
        "skip_special_tokens": True,
        "include_stop_str_in_output": True,
        "max_tokens": 60,
    }
    params |= {"temperature": 0.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "logprobs": 1, "stop": None}
    texts = ["a long prompt", "hi", "a long prompt"]

    async def main_loop():
        await old_client.sleep_inference(level=2)
        await old_client.empty_training_cache()
        await old_client.wake_training()
        await old_client.wake_inference(tags=["weights"])
        await old_client.sync_weights(cuda_ipc=True, low_memory=False)
        await old_client.reset_prefix_cache()
        assert await old_client.sleep_log_prob() == {"status": "no_log_prob_job"}
        return await old_client.generate(prompts=texts, sampling_params=params)

    replies = asyncio.run(main_loop())
    for text, reply in zip(texts, replies, strict=True):
        (same,) = run(old_client.generate([tiny_tokenizer().encode(text)], params))
        assert (reply["token_ids"], reply["finish_reason"]) == (same["token_ids"], same["finish_reason"])
        assert reply["text"] == tiny_tokenizer().decode(reply["token_ids"], skip_special_tokens=True)


def attach_and_score(config, state):
    client = create_client(config, state)
    return client.training_job_id, run(client.fwd_no_grad(payload(SCORING), False))["batch"][
        "logprobs"
    ].numpy()


def test_a_pickled_config_and_state_attach_in_another_process(old_client):
    config, state = pickle.loads(pickle.dumps((old_client.reconnect_config(), old_client.get_server_state())))
    assert (config.comm_protocol, config.sampling_job_id, old_client.log_prob_job_id) == (
        "http",
        old_client.sampling_job_id,
        None,
    )
    assert "training_job_id" not in config.model_dump()
    job_id, logprobs = in_new_process(attach_and_score, config, state)
    assert job_id == old_client.training_job_id
    np.testing.assert_array_equal(
        logprobs, run(old_client.fwd_no_grad(payload(SCORING), False))["batch"]["logprobs"]
    )


def test_the_reference_model_on_a_running_server(own_server, tiny_model):
    host, port = own_server.url.removeprefix("http://").split(":")
    client = create_client(
        LegacyConfig(model_name=tiny_model(), backend="dss-platform", host=host, port=port, log_prob_gpus=1)
    )
    model = reference.load(tiny_model())
    found = run(client.fwd_no_grad(payload(SCORING), reference_model=True))["batch"]["logprobs"]
    torch.testing.assert_close(found, naive_logprobs(model).roll(-1, 1), atol=1e-4, rtol=0)
    (result,) = run(client.log_probs([[5, 6]], [[7]]))["results"]
    assert result["prompt_logprobs"][2][7]["logprob"] == pytest.approx(
        reference.logprobs(model, [5, 6, 7])[2].item(), abs=1e-4
    )
    client.shutdown()


def test_which_methods_are_coroutines(client):
    methods = {
        name: member
        for name, member in vars(LegacyClient).items()
        if inspect.isfunction(member) and name[0] != "_"
    }
    plain = {name for name, method in methods.items() if not inspect.iscoroutinefunction(method)}
    assert plain == {"reconnect_config", "get_server_state", "shutdown"}
    over_ray = LegacyClient(LegacyConfig(model_name="m", comm_protocol="ray"), client)
    assert asyncio.run(over_ray.shutdown()) is None


def test_old_settings_are_honoured_or_named_once(caplog):
    cosine = {
        "type": "WarmupCosineLR",
        "params": {"total_num_steps": 50, "warmup_num_steps": 5, "warmup_type": "linear"},
    }
    adam = {"type": "AdamW", "params": {"lr": 3e-4, "betas": [0.8, 0.9], "eps": 1e-6}}
    old = LegacyConfig(
        model_name="m",
        training_gpus=1,
        ds_config={
            "optimizer": adam,
            "scheduler": cosine,
            "gradient_clipping": 0.5,
            "wall_clock_breakdown": True,
        },
        vllm_config={"max_num_seqs": 9, "swap_space": 4},
    )
    config, _ = old.translate(), old.translate()
    assert config.optimizer.model_dump(exclude_defaults=True) == adam["params"] | {
        "betas": (0.8, 0.9),
        "max_grad_norm": 0.5,
        "schedule": "cosine",
        "warmup_steps": 5,
        "total_steps": 50,
        "min_lr_ratio": 1e-4,
    }
    assert (config.backend, config.comm_protocol, config.seed, config.max_concurrent_sequences) == (
        "onprem",
        "inprocess",
        42,
        9,
    )
    assert caplog.messages == [
        "These old settings have no effect: ds_config.wall_clock_breakdown, vllm_config.swap_space."
    ]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ds_config": {"fp16": {"enabled": True}}}, "fp16.enabled=True"),
        ({"ds_config": {"optimizer": {"type": "Lion"}}}, "type=Lion"),
        ({"ds_config": {"scheduler": {"type": "WarmupLR"}}}, "logarithmic warm-up"),
        ({"ds_worker_config": {"peft_config": {"r": 4}}}, "peft_config.r"),
        ({"vllm_config": {"quantization": "fp8"}}, "quantization=fp8"),
        ({"training_job_id": 1}, "reconnect_config"),
        ({"backend": "cortx"}, "Did you mean 'cortex'"),
    ],
)
def test_old_settings_that_cannot_be_honoured_are_refused(keywords, message):
    with pytest.raises(ConfigError, match=message):
        create_client(LegacyConfig(model_name="m", training_gpus=1, **keywords))


def test_payloads_that_would_train_on_the_wrong_thing_are_refused(client):
    old_client = LegacyClient(LegacyConfig(model_name="m"), client)
    columns = {"response_mask": RESPONSE, "advantages": RESPONSE, "old_log_probs": RESPONSE}
    for request, message in (
        (payload(TRAINING, meta={"actor_config": {"use_kl_loss": True}}, **columns), "needs ref_log_prob"),
        (payload(TRAINING, meta={"policy_loss_config": {"loss_mode": "gspo"}}, **columns), "gspo"),
        (payload(SCORING | {"loss_fn": "verl_grpo"}, **columns), "Add apply_temperature"),
        (payload(TRAINING, **columns, position_ids=REAL), "position_ids"),
        (payload(TRAINING, **columns, loss_mask=REAL), "loss_mask differs"),
        (payload(TRAINING, **columns | {"advantages": RESPONSE[:, P:-1]}), "as wide as input_ids"),
        (payload(TRAINING | {"config": {"eps_clip": 0.1}}, **columns), "does not read processing.config"),
        (payload(TRAINING, meta={"temperature": 0}, **columns), "must be above 0"),
    ):
        with pytest.raises((InputError, UnsupportedError), match=message):
            run(old_client.fwd_bwd(request))


@pytest.mark.parametrize("rows", [[0, 1], [1, 0], [1], [0, 0, 1]])
@pytest.mark.parametrize("shifts", [(0, 0), (1, 1), (0, 1)])
def test_scores_are_aligned_whichever_rows_come_back_to_whichever_client(
    rows, shifts, make_client, tiny_model
):
    client = make_client(log_prob_gpus=1)
    scorer, trainer = (LegacyClient(LegacyConfig(model_name="m"), client) for _ in range(2))
    columns = {"response_mask": RESPONSE, "advantages": torch.tensor([[1.0], [-2.0]]) * RESPONSE}
    for name, is_reference in (("old_log_probs", False), ("ref_log_prob", True)):
        scored = run(scorer.fwd_no_grad(payload(SCORING), is_reference))["batch"]["logprobs"]
        columns[name] = torch.stack([row.roll(shift) for row, shift in zip(scored, shifts, strict=True)])
    actor = {"use_kl_loss": True, "kl_loss_coef": 1, "kl_loss_type": "k2"}
    request = payload(TRAINING, meta={"actor_config": actor}, **columns)
    request["batch"] = {name: column[rows].tolist() for name, column in request["batch"].items()}
    metrics = run(trainer.fwd_bwd(request))["metrics"]
    assert (metrics["actor/ppo_kl"], metrics["kl_loss"]) == pytest.approx((0, 0), abs=1e-5)
    model = reference.load(tiny_model())
    loss = -(columns["advantages"] * naive_logprobs(model))[rows].sum() / RESPONSE[rows].sum()
    reference.assert_same_gradient(reference.take_gradient(client), reference.gradient_of(loss, model))


def test_scores_that_are_off_by_one_beyond_repair_are_refused(client, tiny_model):
    old_client = LegacyClient(LegacyConfig(model_name="m"), client)
    scored = run(old_client.fwd_no_grad(payload(SCORING)))["batch"]["logprobs"]
    from_elsewhere = naive_logprobs(reference.load(tiny_model())).detach().roll(-1, 1)
    for old in (scored[:, P:], scored * RESPONSE, scored * RESPONSE.roll(-1, 1), from_elsewhere):
        request = payload(TRAINING, response_mask=RESPONSE, advantages=RESPONSE, old_log_probs=old)
        with pytest.raises(InputError, match="old_log_probs is one column early"):
            run(old_client.fwd_bwd(request))

    config = LegacyConfig(model_name="m", ds_worker_config={"zorro_train_enable": True})
    with pytest.raises(InputError, match="alignment is unclear"):
        run(LegacyClient(config, client).fwd_no_grad(payload(SCORING) | {"meta": {}}))


def test_a_caller_that_only_resembles_skyrls_integration_is_refused():
    scope = {"ArcticPPOTrainer": object, "create": lambda: create_client(LegacyConfig(model_name="m"))}
    with pytest.raises(
        ConfigError, match=r"looks like SkyRL's integrations\.arctic_rl, but it has 0 configs"
    ):
        exec("create()", scope)


def test_each_old_name_warns_once_at_the_callers_line(tmp_path):
    lines = [
        f"from arctic_platform.{module} import {name}"
        for name, alias in ALIASES.items()
        for module in alias.modules
    ]
    (tmp_path / "old.py").write_text("\n".join([*lines, "import sys; assert 'torch' not in sys.modules"]))
    shown = subprocess.run(
        [sys.executable, "-c", "import old"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    warnings = [line for line in shown.stderr.splitlines() if "FutureWarning" in line]
    for warning, (name, alias) in zip(
        warnings, [row for row in ALIASES.items() if row[1].modules], strict=True
    ):
        line = 1 + lines.index(f"from arctic_platform.{alias.modules[0]} import {name}")
        assert f"old.py:{line}: " in warning
        assert warning.endswith(f"Use {alias.replacement}.")
