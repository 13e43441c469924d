"""The calling convention: futures, order, grouping, failures and deadlines."""

import asyncio
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import arctic_core
from arctic_core import (
    BackendError,
    CrossEntropyLoss,
    DeadlineError,
    LossError,
    StateError,
    create_arctic_rl_client,
)
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.transports.inprocess.transport import InProcessTransport
from tests.support import reference

PARAMS = {"max_tokens": 3}


def test_futures_work_from_any_thread_and_loop(client):
    future = client.generate([[4, 5]], PARAMS)

    async def wait():
        return await future, await client.generate([[4, 5]], PARAMS | {"seed": 1})

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: asyncio.run(wait()), range(3)))
    assert [first for first, _ in results] == [future.result()] * 3
    assert len({tuple(second[0].token_ids) for _, second in results}) == 1


def test_ops_take_effect_in_the_order_submitted(make_client):
    eager, patient = make_client(), make_client()
    generations = []
    for step in range(3):
        generations.append(eager.generate([[4]], PARAMS))
        eager.fwd_bwd(reference.grouped_samples(step))
        eager.step()
        generations.append(eager.generate([[4]], PARAMS))
        eager.sync_weights()
    reference.train(patient, 3)
    reference.assert_same_state(reference.saved_state(eager), reference.saved_state(patient))
    assert [future.result()[0].weight_version for future in generations] == [0, 0, 1, 1, 2, 2]


def test_generate_calls_that_arrive_together_are_prefilled_together(client, monkeypatch):
    passes, real = [], CausalLM.packed_hidden_states
    monkeypatch.setattr("arctic_core.engine.runner.GATHER_WINDOW_S", 0.2)
    monkeypatch.setattr(
        CausalLM, "packed_hidden_states", lambda *given: passes.append(len(given[1])) or real(*given)
    )
    release = threading.Event()
    client.fwd_bwd(reference.grouped_samples(), lambda _, rows: rows[0].sum() * release.wait(30))
    client.sync_weights()  # holds back the calls below, however slowly this thread makes them
    futures = [
        client.generate([[length]], {"max_tokens": length, "ignore_eos": True}) for length in range(1, 40)
    ]
    release.set()
    assert [len(future.result()[0].token_ids) for future in futures] == list(range(1, 40))
    assert 39 in passes
    assert client.generate([]).result() == []


def test_changing_an_array_after_the_call_does_not_change_the_op(client):
    import numpy as np

    token_ids = np.array([4, 5, 6])
    sample = arctic_core.Sample(token_ids)
    token_ids[:] = 9
    assert sample.token_ids.tolist() == [4, 5, 6]


def test_giving_up_on_a_future_does_not_cancel_its_op(client):
    release = threading.Event()
    future = client.fwd_bwd(reference.grouped_samples(), lambda _, rows: rows[0].sum() * release.wait(30))

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.01)

    asyncio.run(give_up())
    release.set()
    assert client.step().result().grad_norm > 0


class FailsOnShortChunks(CrossEntropyLoss):
    def token_terms(self, inputs):
        if len(inputs["logprobs"]) < 3:
            raise MemoryError("out of memory")
        return super().token_terms(inputs)


@pytest.mark.parametrize(
    ("loss", "error", "cause"),
    [
        (FailsOnShortChunks(), BackendError, "out of memory"),
        (lambda _, rows: 1 / 0, LossError, "division by zero"),
        (lambda _, rows: rows[0].sum().item(), LossError, "scalar torch tensor"),
        (lambda _, rows: rows[0].sum().sqrt(), LossError, "is nan"),
    ],
)
def test_a_failed_fwd_bwd_fails_the_next_step_and_drops_the_gradient(loss, error, cause, make_client):
    client, untouched = make_client(max_tokens_per_micro_batch=1), make_client(max_tokens_per_micro_batch=1)
    client.fwd_bwd(reference.grouped_samples(5))
    failed = client.fwd_bwd(reference.grouped_samples(), loss)
    client.fwd_bwd(reference.grouped_samples(6))
    with pytest.raises(StateError, match=f"earlier fwd_bwd failed.*{cause}"):
        client.step().result()
    assert isinstance(failed.exception(), error)
    assert reference.train(client, 1) == reference.train(untouched, 1)
    reference.assert_same_state(reference.saved_state(client), reference.saved_state(untouched))


def test_a_failure_in_an_attached_client_also_fails_the_step(make_client):
    client = make_client(max_tokens_per_micro_batch=1)
    with create_arctic_rl_client(client.reconnect_config()) as other:
        assert other.fwd_bwd(reference.grouped_samples(), FailsOnShortChunks()).exception()
    with pytest.raises(StateError, match="earlier fwd_bwd failed"):
        client.step().result()


def test_an_op_that_gets_no_reply_fails_at_its_deadline(make_client, monkeypatch):
    client = make_client(request_timeout_s=0.05)
    monkeypatch.setattr(InProcessTransport, "send", lambda *_: asyncio.Event().wait())
    with pytest.raises(
        DeadlineError, match=f"generate on job {client.jobs.sampling}.*request_timeout_s=0.05"
    ):
        client.generate([[4]]).result()


def test_shutdown_finishes_submitted_ops_and_refuses_new_ones(client):
    generation, saved = client.generate([[4]], PARAMS), client.save_checkpoint()
    client.shutdown()
    client.shutdown()
    assert (len(generation.result(0)), saved.result(0).global_step) == (1, 0)
    for call in (client.step, client.reconnect_config, lambda: client.generate([[4]])):
        with pytest.raises(StateError, match="shut down"):
            call()


def test_ctrl_c_does_not_wait_for_submitted_ops(client, monkeypatch):
    monkeypatch.setattr(InProcessTransport, "send", lambda *_: asyncio.Event().wait())
    futures = [client.generate([[4]]), client.step(), client.step()]
    with pytest.raises(KeyboardInterrupt), client:
        raise KeyboardInterrupt
    assert [type(future.exception(0)) for future in futures] == [StateError] * 3


def test_a_client_is_not_picklable(client):
    with pytest.raises(StateError, match="reconnect_config"):
        pickle.dumps(client)


def test_the_core_and_its_plugins_load_no_heavy_library():
    script = """
import sys, arctic_core.cli, arctic_core.plugins
assert "verl" in arctic_core.plugins.frameworks()
print(sorted({"torch", "ray", "transformers", "verl"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_a_stop_string_that_is_a_special_token_ends_the_reply(client):
    params = {"n": 16, "temperature": 5, "max_tokens": 30, "seed": 0}
    stops = ({"stop": "<end>"}, {"stop_token_ids": [1]}, {})
    by_text, by_id, unstopped = (client.generate([[5]], params | stop).result() for stop in stops)
    replies = [[(each.token_ids, each.text) for each in found] for found in (by_text, by_id, unstopped)]
    assert replies[0] == replies[1] != replies[2]
