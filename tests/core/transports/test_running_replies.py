"""Nothing waits for the longest reply, on any of our transports.

The sampler is ours, slowed down so that a long reply is still running when a test acts.
"""

import asyncio
import time
from concurrent.futures import wait

import numpy as np
import pytest

from arctic_core import (
    BackendError,
    DeadlineError,
    InputError,
    Sampler,
    UnsupportedError,
    create_arctic_rl_client,
    hookimpl,
    register_plugin,
)
from arctic_core.engine import sampler
from arctic_core.engine.trainer import Trainer
from arctic_core.transports.ray.cluster import ray_connection
from tests.support import reference
from tests.support.tiny_models import VOCAB_SIZE

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning", "ignore::FutureWarning:ray"
)

PROMPT, TICK_S = [4, 5, 6], 0.02
SHORT = {"max_tokens": 2, "ignore_eos": True}
ENDLESS = {"max_tokens": 1000, "ignore_eos": True}


class Slow(sampler.Sampler):
    def tick(self):
        time.sleep(TICK_S)
        super().tick()


class Plugin:
    @hookimpl
    def arctic_rl_samplers(self):
        return [Sampler("slow", Slow)]


@pytest.fixture(scope="module")
def clients(tiny_model, own_server, tmp_path_factory):
    """Each is made once, because Ray's workers take seconds to start."""
    settings = {
        "model_name": tiny_model(),
        "optimizer": {"lr": 0.03},
        "checkpoint_path": tmp_path_factory.mktemp("run"),
    }
    remove = register_plugin(Plugin())
    with ray_connection(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "Sampler", Slow)
        made = {
            "inprocess": create_arctic_rl_client(settings),
            "ray": create_arctic_rl_client(settings | {"sampler": "slow", "sampling_gpus": 2}),
            "server": create_arctic_rl_client(settings | own_server.settings()),
        }
        patch.undo()
        made["attached"] = create_arctic_rl_client(made["inprocess"].reconnect_config())
        yield made
        for each in reversed(made.values()):
            each.shutdown()
    remove()


@pytest.fixture(params=["inprocess", "attached", "ray", "server"])
def slow(request, clients):
    return clients[request.param]


def test_a_call_returns_when_its_own_replies_do_and_another_can_be_cancelled(slow):
    long = [slow.generate([PROMPT, [7]], ENDLESS) for _ in range(2)]
    short = slow.generate([PROMPT], SHORT)
    assert len(short.result()[0].token_ids) == 2
    assert long[0].cancel()
    assert wait(long, timeout=0.2) == ({long[0]}, {long[1]})

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(long[1], 0.01)

    asyncio.run(give_up())
    # This waits until the sampler is idle, which the long replies would have put off for 20 s.
    slow.reset_prefix_cache().result(timeout=1000 * TICK_S - 2)


def test_cancelling_one_call_of_several_stops_only_that(slow):
    stopped, kept = slow.generate([PROMPT], ENDLESS), slow.generate([PROMPT], SHORT | {"max_tokens": 20})
    slow.generate([PROMPT], SHORT).result()
    stopped.cancel()
    assert len(kept.result()[0].token_ids) == 20
    slow.reset_prefix_cache().result(timeout=1000 * TICK_S - 2)


def test_a_bad_request_fails_alone(slow):
    banned = {"min_tokens": 1, "max_tokens": 2, "stop_token_ids": list(range(VOCAB_SIZE))}
    good, bad = slow.generate([PROMPT], SHORT), slow.generate([PROMPT], banned)
    assert isinstance(bad.exception(), InputError)
    assert len(good.result()[0].token_ids) == 2


def test_each_log_prob_is_that_of_the_weights_that_drew_it(slow, tmp_path):
    def present_weights(name):
        return reference.load(slow.export_hf(tmp_path / name).result().path)

    first = slow.sync_weights().result().weight_version
    models = {first: present_weights("before")}
    reference.train(slow, 1)
    models[first + 1] = present_weights("after")
    prompts = [PROMPT, [7]]
    running = slow.generate(prompts, {"max_tokens": 120, "ignore_eos": True, "temperature": 0.7})
    slow.generate(prompts, SHORT).result()
    assert slow.sync_weights(in_flight=True).result().weight_version == first + 1
    (later,) = slow.generate([PROMPT], SHORT).result()
    assert (later.weight_version, later.weight_versions) == (first + 1, None)
    for prompt, reply in zip(prompts, running.result(), strict=True):
        assert reply.weight_versions == sorted(reply.weight_versions)
        assert (reply.weight_version, set(reply.weight_versions)) == (first, set(models))
        under = {
            version: reference.reply_logprobs(each, prompt, reply, 0.7) for version, each in models.items()
        }
        expected = [under[version][index] for index, version in enumerate(reply.weight_versions)]
        np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)
        assert np.abs(under[first] - under[first + 1]).mean() > 0.1


def test_a_deadline_counts_only_time_without_progress(slow):
    with create_arctic_rl_client(slow.reconnect_config().replace(request_timeout_s=3)) as hasty:
        (reply,) = hasty.generate([PROMPT], SHORT | {"max_tokens": int(4 / TICK_S)}).result()
    assert len(reply.token_ids) == 4 / TICK_S


@pytest.mark.parametrize("name", ["inprocess", "server"])
def test_a_sampler_that_hangs_meets_the_deadline(name, clients, monkeypatch):
    real = Slow.tick
    monkeypatch.setattr(Slow, "tick", lambda self: (time.sleep(1.5), real(self)))
    config = clients[name].reconnect_config().replace(request_timeout_s=0.3)
    with create_arctic_rl_client(config) as hasty, pytest.raises(DeadlineError, match="no progress"):
        hasty.generate([PROMPT], SHORT).result()
    monkeypatch.undo()
    clients[name].reset_prefix_cache().result()


def test_an_in_flight_sync_that_breaks_off_fails_the_running_replies(clients, monkeypatch):
    slow, real = clients["inprocess"], Trainer.weights
    running = slow.generate([PROMPT], ENDLESS)
    slow.generate([PROMPT], SHORT).result()
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer,
            "weights",
            lambda self: (
                real(self) | {"pieces": [first := real(self)["pieces"][0], first._replace(name="absent")]}
            ),
        )
        assert isinstance(slow.sync_weights(in_flight=True).exception(), BackendError)
    with pytest.raises(BackendError, match="left mixed weights"):
        running.result()
    slow.sync_weights()
    assert slow.generate([PROMPT], SHORT).result()


def test_on_cortex_a_short_call_does_not_share_a_long_ones_request(
    cortex_server, make_client, quick_polls, monkeypatch
):
    monkeypatch.setattr(sampler, "Sampler", Slow)
    client = make_client(**cortex_server.settings())
    long = client.generate([PROMPT], ENDLESS)
    client.generate([PROMPT], SHORT).result()
    assert long.cancel()
    with pytest.raises(UnsupportedError, match="which weights drew which tokens"):
        client.sync_weights(in_flight=True)
