"""The client on two simulated GPUs: the sampler and the reference on one, and the trainer on the other.

A scenario is a function of a client's settings. `on_gpu` runs it in the process that has the devices, and
fails it if devices were mixed or a fallback was logged.
"""

import time
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from arctic_core import PPOLoss, Sample, create_arctic_rl_client
from arctic_core.engine.decoding import token_sampling
from arctic_core.engine.devices import release_memory
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.sampler import Sampler
from tests.core.client import test_candidates as candidates
from tests.support import reference, simulated_gpu

SAMPLER, TRAINER = "cuda:0", "cuda:1"
PROMPTS = [list(range(4, 14)), list(range(4, 34))]
PLAIN = {"n": 2, "max_tokens": 11, "seed": 1}


@pytest.fixture
def settings(tiny_model, tmp_path):
    def make(architecture="qwen3", num_layers=1, **changes):
        return {
            "model_name": tiny_model(architecture, num_hidden_layers=num_layers),
            "device": "cuda",
            "dtype": "float32",
            "sampler": "arctic",
            "cpu_threads": 1,
            "checkpoint_path": tmp_path,
            # Adam's first moment is then the last gradient. eps keeps rounding out of the update.
            "optimizer": {"lr": 1e-2, "betas": (0.0, 0.999), "eps": 1e-3, "max_grad_norm": None},
        } | changes

    return make


@pytest.fixture
def like_the_cpu(on_gpu):
    def compare(scenario, settings):
        found = on_gpu(scenario, settings)
        torch.testing.assert_close(found, scenario(settings | {"device": "cpu"}), rtol=1e-3, atol=1e-4)
        return found

    return compare


def started(settings):
    client = create_arctic_rl_client(settings)
    assert client.capabilities.shares_prompts
    return client


def sampled(client, prompts=PROMPTS, **params):
    replies = client.generate(prompts, PLAIN | params).result()
    return [
        {"tokens": each.token_ids, "logprobs": each.logprobs, "top": each.top_logprobs} for each in replies
    ]


def gap_to_trainer(client, replies):
    prompts = [prompt for prompt in PROMPTS for _ in range(PLAIN["n"])]
    rows = [Sample(prompt + reply["tokens"]) for prompt, reply in zip(prompts, replies, strict=True)]
    scores = client.fwd_no_grad(rows).result().logprobs
    pairs = zip(scores, prompts, replies, strict=True)
    return np.concatenate([np.abs(row[len(prompt) :] - reply["logprobs"]) for row, prompt, reply in pairs])


def a_step(settings):
    with started(settings) as client:
        samples = reference.grouped_samples()
        scores = client.fwd_no_grad(samples, entropy=True, top_k=3).result().outputs
        loss = client.fwd_bwd(samples, PPOLoss(entropy_coef=0.01)).result()
        client.fwd_bwd(candidates.SAMPLES, candidates.candidate_function, outputs=candidates.OUTPUTS)
        norm = client.step().result().grad_norm
        client.sync_weights().result()
        assert client.weight_norm().result().in_sync
        replies = sampled(client)
        return {
            "scores": scores,
            "loss": (loss.loss, loss.metrics["num_targets"], norm),
            "gradient": reference.last_gradient(client),
            "replies": replies,
            "gap": gap_to_trainer(client, replies),
        }


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        pytest.param("qwen3", {"lora": {"rank": 4}}, id="lora"),
        pytest.param("gemma2", {"activation_checkpointing": True}, id="windows, caps and recomputation"),
        pytest.param("gpt_oss", {}, id="sinks and experts"),
        pytest.param("gpt2", {"colocate": True}, id="tied weights on one device"),
    ],
)
def test_a_step_gives_what_the_cpu_gives(like_the_cpu, settings, architecture, changes):
    assert like_the_cpu(a_step, settings(architecture, 2, **changes))["gap"].max() < 1e-4


def distance(found, expected):
    found, expected = (torch.cat([each[name].flatten() for name in expected]) for each in (found, expected))
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("changes", [{}, {"lora": {"rank": 4}}], ids=["full", "lora"])
def test_a_gpu_computes_in_bf16_by_default_and_is_as_near_to_fp32_as_the_cpu_is(on_gpu, settings, changes):
    found = on_gpu(a_step, settings(dtype="auto", **changes))
    exact, rounded = (
        a_step(settings(device="cpu", dtype=each, **changes)) for each in ("float32", "bfloat16")
    )
    error, own_error = (distance(each["gradient"], exact["gradient"]) for each in (found, rounded))
    assert 1e-3 < error < 2 * own_error
    assert found["gap"].mean() < 0.05


def every_way_to_sample(settings):
    with started(settings | {"training_gpus": 0}) as client:
        choices = [
            {"temperature": 0},
            {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.02, "logprobs_mode": "processed"},
            {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5, "max_tokens": 4},
            {"logit_bias": {0: 9.0}, "min_tokens": 3},
            {"top_logprobs": 3, "top_k": 2, "logprobs_mode": "processed", "max_tokens": 3},
            {"stop": list("abcdefgh")},
        ]
        # All at once, so that rows with different settings share a batch.
        calls = [client.generate(PROMPTS, PLAIN | {"max_tokens": 5} | each) for each in choices]
        found = [
            [(each.token_ids, each.logprobs, each.top_logprobs) for each in call.result()] for call in calls
        ]
        next_turn = [[*PROMPTS[0], *found[0][0][0], 5, 6]]
        found.append(sampled(client, next_turn, **choices[1]))
        client.reset_prefix_cache().result()
        return [*found, sampled(client, next_turn, max_tokens=2)]


def test_filters_penalties_and_a_cached_turn_give_what_the_cpu_gives(like_the_cpu, settings):
    like_the_cpu(every_way_to_sample, settings())


def further_models(settings):
    def squared(samples, rows):
        return sum(row.square().sum() for row in rows)

    critic = {"critic": {"head": "value", "trained": True}}
    with started(settings | {"log_prob_gpus": 1, "sampling_gpus": 0, "models": critic}) as client:
        samples, found = reference.grouped_samples(), []
        for model in (client, client.model("critic")):
            for _ in range(2):  # the second goes back through the activations of its scoring pass
                found += [model.fwd_bwd(samples, squared).result().loss, model.step().result().grad_norm]
        client.sleep_log_prob().result()
        client.wake_log_prob().result()
        return [*found, client.log_probs(PROMPTS, [[5, 6], [7]]).result()]


def test_a_reference_a_critic_and_a_loss_function_give_what_the_cpu_gives(like_the_cpu, settings):
    like_the_cpu(further_models, settings())


def sync_during_a_reply(settings):
    tick, num_ticks = Sampler.tick, []

    def waits_for_the_sync(sampler):
        if len(num_ticks) >= 2 and sampler.weight_version == 0:
            time.sleep(0.001)
        else:
            tick(sampler)
            num_ticks.append(1)

    with started(settings) as client, patch.object(Sampler, "tick", waits_for_the_sync):
        call = client.generate(PROMPTS[:1], {"max_tokens": 14, "ignore_eos": True})
        reference.train(client, 1)
        while len(num_ticks) < 2 and not call.done():
            time.sleep(0.001)
        client.sync_weights(in_flight=True).result()
        (reply,) = call.result()
        return reply, client.fwd_no_grad([Sample(PROMPTS[0] + reply.token_ids)]).result().logprobs[0][-14:]


def test_a_reply_goes_on_under_the_weights_of_an_in_flight_sync(on_gpu, settings):
    reply, new = on_gpu(sync_during_a_reply, settings())
    old = reference.reply_logprobs(reference.load(settings()["model_name"]), PROMPTS[0], reply)
    assert reply.weight_versions == [0] * 9 + [1] * 5  # the prefill's token and one burst
    assert np.abs(new - old).mean() > 0.01
    np.testing.assert_allclose(reply.logprobs, np.where(reply.weight_versions, new, old), atol=1e-4)


def allocated():
    release_memory()
    return np.array([simulated_gpu.memory_allocated(device) for device in (SAMPLER, TRAINER)])


def a_nap(settings, sleeps):
    with started(settings) as client:
        reference.train(client, 1)
        client.sync_weights()
        sampled(client, max_tokens=2)
        client.fwd_bwd(reference.grouped_samples(1)).result()
        awake = allocated()
        if sleeps:
            client.empty_training_cache().result()
            client.sleep_inference().result()
            client.sleep_training().result()
            assert (allocated() < awake / 50).all()  # the rotary tables stay
            client.wake_inference().result()
            client.wake_training().result()
        client.step()
        return sampled(client, max_tokens=2), reference.saved_state(client)


def test_sleep_empties_both_devices_and_changes_nothing(on_gpu, settings):
    reference.assert_same_state(*(on_gpu(a_nap, settings(dtype="auto"), sleeps) for sleeps in (True, False)))


def memory_of_two_steps(settings):
    with started(settings | {"sampling_gpus": 0, "colocate": True}) as client:
        reference.train(client, 2)
        client.sleep_training().result()
        client.wake_training().result()
        return allocated().sum(), reference.saved_state(client)


def test_an_offloaded_optimizer_keeps_its_moments_off_the_gpu_and_changes_nothing(on_gpu, settings):
    (less, found), (more, expected) = (
        on_gpu(memory_of_two_steps, settings(dtype="bfloat16", offload_optimizer=each))
        for each in (True, False)
    )
    reference.assert_same_state(found, expected)
    assert more - less >= sum(tensor.nbytes for name, tensor in expected.items() if "/exp_avg" in name) > 0


def a_long_prefix(settings):
    with started(settings | {"sampling_gpus": 0}) as client:
        samples = reference.grouped_samples(prompt_lengths=[60], reply_lengths=[9, 10, 11, 12])
        metrics = client.fwd_bwd(samples).result().metrics
        return metrics["num_computed_tokens"], reference.take_gradient(client)


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_prefix_longer_than_a_micro_batch_is_computed_once(on_gpu, settings, recomputes):
    small = settings("gemma2", 2, max_tokens_per_micro_batch=24, activation_checkpointing=recomputes)
    (num_tokens, found), (num_unique, expected) = (
        on_gpu(a_long_prefix, small),
        a_long_prefix(settings("gemma2", 2, device="cpu")),
    )
    assert num_tokens <= 1.1 * num_unique
    reference.assert_same_gradient(found, expected)


def saved_after_a_step(settings):
    with started(settings) as client:
        reference.train(client, 1)
        path, exported = (
            client.save_checkpoint().result().path,
            Path(mkdtemp(dir=settings["checkpoint_path"])),
        )
        client.export_hf(exported).result()
        reference.train(client, 1, first=1)
        return path, load_file(exported / "model.safetensors"), reference.saved_state(client)


def resumed(settings, path):
    with started(settings) as client:
        client.load_checkpoint(path).result()
        assert client.weight_norm().result().in_sync
        reference.train(client, 1, first=1)
        return reference.saved_state(client)


@pytest.mark.parametrize(
    "changes", [{"offload_optimizer": True}, {"lora": {"rank": 4}}], ids=["offloaded", "lora"]
)
def test_exports_are_the_cpus_and_checkpoints_move_between_devices(on_gpu, settings, changes):
    gpu, cpu = settings(**changes), settings(device="cpu", **changes)
    (from_gpu, *found), (from_cpu, *expected) = on_gpu(saved_after_a_step, gpu), saved_after_a_step(cpu)
    found += [on_gpu(resumed, gpu, from_cpu), resumed(cpu, from_gpu)]
    torch.testing.assert_close(found, [*expected, expected[1], expected[1]], rtol=1e-3, atol=1e-4)


def test_a_run_in_bf16_resumes_with_the_same_bits(on_gpu, settings):
    path, _, expected = on_gpu(saved_after_a_step, settings(dtype="bfloat16"))
    reference.assert_same_state(on_gpu(resumed, settings(dtype="bfloat16"), path), expected)


def events_of_each_op(settings):
    with started(settings) as client:
        samples, counts = reference.grouped_samples(), {}
        ops = {
            "one burst": lambda: client.generate(PROMPTS, PLAIN | {"max_tokens": 2, "ignore_eos": True}),
            "two bursts": lambda: client.generate(
                [[9, 8], [7]], PLAIN | {"max_tokens": 17, "ignore_eos": True}
            ),
            "fwd_no_grad": lambda: client.fwd_no_grad(samples),
            "fwd_bwd": lambda: client.fwd_bwd(samples),
            "step": client.step,
            "sync_weights": client.sync_weights,
        }
        for name, op in ops.items():
            simulated_gpu.events.clear()
            op().result()
            counts[name] = simulated_gpu.events.copy()
        return counts


def test_a_layer_costs_one_flex_attention_call_and_no_wait_and_a_burst_one_wait(on_gpu, settings):
    shallow, deep = (on_gpu(events_of_each_op, settings("mistral", count, dtype="auto")) for count in (1, 3))
    assert [each["waits"] for each in shallow.values()] == [each["waits"] for each in deep.values()]
    assert deep["two bursts"]["waits"] == deep["one burst"]["waits"] + 1
    for op in ("one burst", "fwd_no_grad", "fwd_bwd"):  # the sampler's calls are its prefill's
        assert (deep[op]["flex"], deep[op]["sdpa"]) == (3, 0), op


def with_a_planted_bug(settings, place):
    def on_host(values, device):
        return torch.tensor(values)

    def on_the_first_gpu(model, values):
        return torch.tensor(values).to(SAMPLER)

    bugs = {
        "noise on the host": patch.object(token_sampling, "to_device", on_host),
        "inputs on the wrong GPU": patch.object(CausalLM, "on_device", on_the_first_gpu),
    }
    with bugs[place]:
        a_step(settings)


@pytest.mark.parametrize("place", ["noise on the host", "inputs on the wrong GPU"])
def test_a_planted_device_bug_is_caught(on_gpu, settings, place):
    with pytest.raises(AssertionError, match="same device"):
        on_gpu(with_a_planted_bug, settings(), place)


def test_a_fallback_to_the_plain_path_is_caught(on_gpu, settings):
    with pytest.raises(AssertionError, match="plain path"):
        on_gpu(a_step, settings("bloom"))
