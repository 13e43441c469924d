import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from arctic_core import CrossEntropyLoss, OptimizerConfig, PPOLoss, StateError
from arctic_core.engine import scorer
from arctic_core.engine.runner import compute_thread
from tests.support import reference
from tests.support.tiny_models import VOCAB_SIZE


def test_steps_equal_torch_adamw_with_clipping(make_client, tiny_model):
    settings = {"lr": 1e-3, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}
    client = make_client(optimizer=settings | {"max_grad_norm": 0.5})
    model = reference.load(tiny_model())
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    for step in range(3):
        halves = reference.grouped_samples(step), reference.grouped_samples(step + 10)
        reference.gradient_of(sum(reference.cross_entropy(model, half) for half in halves), model)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        for half in halves:
            client.fwd_bwd(half, "cross_entropy")
        result = client.step().result()
        assert (result.global_step, result.skipped) == (step + 1, False)
        assert result.grad_norm == pytest.approx(norm.item(), rel=1e-5)
        assert result.grad_norm > 0.5
    state = reference.saved_state(client)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(state[name], weight.detach(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [4, 8, 8, 8, 8, 8, 8]),
        ("linear", [4, 8, 8, 6, 4, 2, 2]),
        ("cosine", [4, 8, 8, 6.5, 3.5, 2, 2]),
    ],
)
def test_schedules(schedule, rates):
    settings = OptimizerConfig(lr=8, schedule=schedule, warmup_steps=2, total_steps=5, min_lr_ratio=0.25)
    assert [settings.learning_rate(step) for step in range(7)] == pytest.approx(rates)


def test_a_learning_rate_given_to_step_holds_for_that_step_only(client):
    before = reference.saved_state(client)
    client.fwd_bwd(reference.grouped_samples())
    assert client.step(learning_rate=0).result().learning_rate == 0
    after = reference.saved_state(client)
    reference.assert_same_state({name: after[name] for name in before}, before)
    assert reference.train(client, 1).learning_rate == 1e-2


def test_step_needs_a_gradient(client):
    reference.train(client, 1)
    with pytest.raises(StateError, match="Call fwd_bwd before each step"):
        client.step().result()


def test_the_reference_model_stays_frozen(make_client, tiny_model):
    client, samples = make_client(log_prob_gpus=1), reference.grouped_samples()
    start = client.fwd_no_grad(samples).result().logprobs
    reference.train(client, 2)
    client.sync_weights().result()
    assert not np.allclose(client.fwd_no_grad(samples).result().logprobs[4], start[4], atol=1e-2)
    frozen = client.fwd_no_grad(samples, reference_model=True).result().logprobs
    np.testing.assert_array_equal(np.concatenate(frozen), np.concatenate(start))
    (completion,) = client.log_probs([samples[4].token_ids[:12]], [samples[4].token_ids[12:]]).result()
    np.testing.assert_allclose(completion, start[4][12:], atol=1e-5)


def test_logits_are_made_only_for_targets_and_in_bounded_chunks(client, monkeypatch):
    monkeypatch.setattr(scorer, "LOGITS_PER_CHUNK", dict.fromkeys(("cpu", "cuda"), 10 * VOCAB_SIZE))
    rng, rows = np.random.default_rng(0), []

    def record(module, inputs, output):
        if getattr(module, "out_features", None) == VOCAB_SIZE:
            rows.append(output.numel() // VOCAB_SIZE)

    with torch.nn.modules.module.register_module_forward_hook(record):
        client.fwd_bwd(
            [reference.make_sample(rng, reference.tokens(rng, 200), reference.tokens(rng, 35))]
        ).result()
    assert sum(rows) == 35
    assert max(rows) <= 10


@pytest.mark.parametrize(("setting", "passes"), [(False, 1), ("auto", 1), (True, 2)])
def test_activation_checkpointing_runs_each_layer_again(setting, passes, make_client):
    client, calls = make_client(activation_checkpointing=setting), []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: calls.append(type(module).__name__)
    ):
        client.fwd_bwd(reference.grouped_samples()).result()
    assert calls.count("LlamaAttention") == 2 * passes


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_is_off(recompute, tiny_model, make_client):
    folder = tiny_model("gpt2", attn_pdrop=0.5, embd_pdrop=0.5, resid_pdrop=0.5)
    client, samples = (
        make_client(folder, log_prob_gpus=1, activation_checkpointing=recompute),
        reference.grouped_samples(),
    )
    old, ref = (
        client.fwd_no_grad(samples, reference_model=frozen).result().logprobs for frozen in (False, True)
    )
    samples = [
        dataclasses.replace(row, old_logprobs=a, ref_logprobs=b)
        for row, a, b in zip(samples, old, ref, strict=True)
    ]
    metrics = client.fwd_bwd(samples, PPOLoss(kl_coef=1, kl_estimator="abs")).result().metrics
    assert metrics["ratio"] == pytest.approx(1, abs=1e-6)
    assert metrics["kl_loss"] == pytest.approx(0, abs=1e-6)


def test_small_updates_survive_bfloat16_compute(make_client):
    moved = {}
    for dtype in ("float32", "bfloat16"):
        client = make_client(dtype=dtype, sampling_gpus=0, optimizer={"lr": 1e-6})
        before = reference.saved_state(client)
        for _ in range(50):
            client.fwd_bwd(reference.grouped_samples(reply_lengths=(5,)), "cross_entropy")
            client.step()
        after = reference.saved_state(client)
        moved[dtype] = sum((after[name] - before[name]).abs().sum().item() for name in before)
    assert moved["float32"] > 0
    assert moved["bfloat16"] == pytest.approx(moved["float32"], rel=0.05)


class ExplodingLoss(CrossEntropyLoss):
    def token_terms(self, inputs):
        return inputs["logprobs"] * torch.inf, {}


def test_a_non_finite_gradient_skips_the_step(make_client):
    client, untouched = make_client(), make_client()
    reference.train(client, 1)
    before = reference.saved_state(client)
    client.fwd_bwd(reference.grouped_samples(), ExplodingLoss())
    result = client.step().result()
    assert (result.skipped, result.global_step, np.isfinite(result.grad_norm)) == (True, 1, False)
    reference.assert_same_state(reference.saved_state(client), before)

    assert not reference.train(client, 1, first=1).skipped
    reference.train(untouched, 2)
    reference.assert_same_state(reference.saved_state(client), reference.saved_state(untouched))


def test_sleeping_and_emptying_caches_keep_the_accumulated_gradient(make_client):
    client, untouched = make_client(log_prob_gpus=1), make_client()
    reference.train(client, 1)
    client.empty_training_cache()
    client.fwd_bwd(reference.grouped_samples(1))
    for op in (
        client.empty_training_cache,
        client.sleep_training,
        client.sleep_log_prob,
        client.wake_log_prob,
    ):
        assert op().result() is None
    client.step()
    assert client.wake_training().result() is None
    reference.train(untouched, 2)
    reference.assert_same_state(reference.saved_state(client), reference.saved_state(untouched))


def test_sleep_takes_the_memory_away_and_wake_changes_nothing(client, make_client):
    awake = make_client()
    for each in (client, awake):
        reference.train(each, 1)
        each.fwd_bwd(reference.grouped_samples(3))
    client.sleep_training()
    client.sleep_inference().result()
    for job in client._transport._running.values():
        assert sum(tensor.untyped_storage().nbytes() for tensor in job.engine._held_tensors()) == 0
    for each in (client, awake):
        each.step()
        each.sync_weights()
    assert client.weight_norm().result().in_sync
    reference.assert_same_state(*map(reference.saved_state, (client, awake)))


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 4}}, {"dtype": "bfloat16"}], ids=str)
def test_a_scoring_pass_is_reused_only_for_the_same_rows_and_weights(settings, make_client, monkeypatch):
    from arctic_core.engine.model.causal_lm import CausalLM

    scoring, plain = (make_client(log_prob_gpus=1, **settings) for _ in range(2))
    samples, passes, compute = reference.grouped_samples(), [], CausalLM.hidden_states
    monkeypatch.setattr(CausalLM, "hidden_states", lambda *arguments: passes.append(1) or compute(*arguments))

    def num_training_passes(rows=samples, between=lambda: None):
        scoring.fwd_no_grad(samples).result()
        scoring.fwd_no_grad(samples, reference_model=True).result()
        between()
        passes.clear()
        scoring.fwd_bwd(rows).result()
        count = len(passes)
        plain.fwd_bwd(rows)
        assert scoring.step().result().grad_norm == plain.step().result().grad_norm
        return count

    def step_both():
        for client in (scoring, plain):
            client.fwd_bwd(samples[:2])
            client.step().result()

    assert [num_training_passes() for _ in range(3)] == [1, 0, 0]
    assert num_training_passes(between=lambda: scoring.sleep_training().result()) == 1
    assert num_training_passes(between=step_both) == 1
    assert [num_training_passes(), num_training_passes(samples[:-1])] == [1, 1]
    reference.assert_same_state(reference.saved_state(scoring), reference.saved_state(plain))


def test_cpu_threads_leaves_the_programs_own_threads_alone(make_client):
    def in_a_new_thread():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(torch.get_num_threads).result()

    before = (
        torch.get_num_threads(),
        in_a_new_thread(),
        compute_thread().submit(torch.get_num_threads).result(),
    )
    wanted = before[0] + 1
    client = make_client(cpu_threads=wanted, sampling_gpus=0)
    assert compute_thread().submit(torch.get_num_threads).result() == wanted
    assert (torch.get_num_threads(), in_a_new_thread()) == before[:2]
    client.shutdown()
    make_client(sampling_gpus=0)
    assert compute_thread().submit(torch.get_num_threads).result() == before[1]


@pytest.mark.parametrize("then", ["step", "load_checkpoint", "sleep_training", "sleep_inference"])
def test_the_sampler_keeps_the_synced_weights_whatever_the_trainer_does_next(then, client):
    """In one process on a CPU, the two share their memory after a sync."""

    def sample():
        return client.generate([[5, 6, 7]], {"max_tokens": 6, "seed": 0}).result()[0].logprobs

    samples = reference.grouped_samples()
    client.save_checkpoint()
    reference.train(client, 1)
    client.sync_weights()
    synced, scores = sample(), client.fwd_no_grad(samples).result().logprobs
    if then == "load_checkpoint":  # which syncs by itself
        client.load_checkpoint()
        synced = sample()
        reference.train(client, 1)
    elif then == "step":
        reference.train(client, 1)
    else:
        getattr(client, then)().result()
    if then == "sleep_inference":
        np.testing.assert_array_equal(client.fwd_no_grad(samples).result().logprobs[0], scores[0])
    client.reset_prefix_cache()
    assert sample() == synced
    assert client.weight_norm().result().in_sync == then.startswith("sleep")
