"""A faulty network and owners that die: no step twice, no wrong weights, no job left."""

import base64
import collections
import json
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from arctic_core import ArcticError, BackendError, DeadlineError, OutcomeUnknownError, create_arctic_rl_client
from arctic_core.server import job_registry
from arctic_core.transports.http import transport
from arctic_core.transports.http.job import polling
from tests.support import reference
from tests.support.processes import wait_until
from tests.support.servers import PREFIX, RESET, Call, Reply, proxying


def is_step(call):
    return call.route == "step" or (call.route == "arctic" and b'\\"op\\": \\"step\\"' in call.body)


def is_create(call):
    return (call.method, call.path) == ("POST", PREFIX)


def once(applies, fault):
    fired = []

    def handle(call):
        if applies(call) and not fired:
            fired.append(call)
            return fault(call)
        return call.forward()

    return handle


LOSSES = {
    "reply dropped": lambda call: call.forward() and None,
    "504 after": lambda call: call.forward() and Reply(504),
    "request dropped": lambda call: RESET,
    "503 before": lambda call: Reply(503),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_step_is_applied_exactly_once(loss, server, make_client, client, quick_polls):
    with (
        proxying(server.url, once(is_step, LOSSES[loss])) as proxy,
        make_client(**server.settings(proxy.url)) as remote,
    ):
        assert reference.train(remote, 2).global_step == 2
        reference.train(client, 2)
        torch.testing.assert_close(
            reference.saved_state(remote), reference.saved_state(client), atol=1e-4, rtol=1e-3
        )
    never_resent = server.board.options.cortex_only and loss in ("reply dropped", "504 after")
    assert sum(map(is_step, proxy.calls)) == (2 if never_resent else 3)


def test_without_evidence_the_outcome_is_unknown(cortex_server, make_client, quick_polls):
    losing = once(is_step, LOSSES["reply dropped"])
    with (
        proxying(
            cortex_server.url, lambda call: Reply(403) if call.route == "save" else losing(call)
        ) as proxy,
        make_client(**cortex_server.settings(proxy.url)) as remote,
        pytest.raises(OutcomeUnknownError, match="Outcome unknown"),
    ):
        reference.train(remote, 1)
    assert proxy.count("step") == 1


def test_a_step_that_arrives_late_is_noticed(cortex_server, make_client, quick_polls):
    held = []
    with (
        proxying(cortex_server.url, once(is_step, held.append)) as proxy,
        make_client(**cortex_server.settings(proxy.url)) as remote,
    ):
        reference.train(remote, 1)
        remote.fwd_bwd(reference.grouped_samples()).result()
        held[0].forward()
        with pytest.raises(OutcomeUnknownError, match="from step 1 to 3"):
            reference.train(remote, 1)


def test_retry_after_is_honoured(own_server, make_client):
    times = []
    busy = once(is_step, lambda call: Reply.of({}, 429, Retry_After="1"))
    with (
        proxying(
            own_server.url, lambda call: (is_step(call) and times.append(time.monotonic())) or busy(call)
        ) as proxy,
        make_client(**own_server.settings(proxy.url)) as remote,
    ):
        reference.train(remote, 1)
    assert times[1] - times[0] >= 1


def flip(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(7)]) + data[at + 1 :]


def faulty_network(seed, counts):
    rng = random.Random(seed)

    def truncated_reply(call):
        reply = call.forward()
        reply.sent_bytes = len(reply.body) // 2
        return reply

    def damaged_request_chunk(call):
        if b"request_chunk" in call.body[:600]:
            call.body = flip(call.body, rng) if rng.random() < 0.8 else call.body[: len(call.body) // 2]
        return call.forward()

    def damaged_result_chunk(call):
        reply = call.forward()
        if b"result_chunk" not in reply.body:
            return reply
        status = json.loads(reply.body)
        event = status["events"][0]
        chunk = base64.b64decode(event["payload_b64"])
        event["payload_b64"] = base64.b64encode(
            flip(chunk, rng) if rng.random() < 0.5 else chunk[:-5]
        ).decode()
        return Reply.of(status)

    faults = LOSSES | {
        "reset after": lambda call: call.forward() and RESET,
        "429": lambda call: Reply.of({}, 429, Retry_After="0"),
        "500": lambda call: Reply(500, b"<html>"),
        "truncated reply": truncated_reply,
        "damaged request chunk": damaged_request_chunk,
        "damaged result chunk": damaged_result_chunk,
    }

    def handle(call):
        name = rng.choice(list(faults)) if rng.random() < 0.2 else None
        counts[name] += 1
        return faults.get(name, Call.forward)(call)

    return handle


def short_run(config):
    with create_arctic_rl_client(config) as client:
        for step in range(2):
            replies = client.generate([[4, 5]], {"n": 2, "max_tokens": 4, "seed": step}).result()
            rng = reference.np.random.default_rng(step)
            client.fwd_bwd([reference.make_sample(rng, [4, 5], reply.token_ids) for reply in replies])
            client.step().result()
            client.sync_weights().result()
        return reference.saved_state(client)


def test_100_seeded_faulty_runs_on_each_api_end_right_or_with_an_error(server, tiny_model, quick_polls):
    config = {"model_name": tiny_model(num_hidden_layers=1), "optimizer": {"lr": 1e-2}}
    expected, counts = short_run(config | server.settings()), collections.Counter()

    def run(seed):
        with proxying(server.url, faulty_network(seed, counts)) as proxy:
            try:
                reference.assert_same_state(short_run(config | server.settings(proxy.url)), expected)
                return "right"
            except ArcticError as error:
                return type(error).__name__
            finally:
                own = {json.loads(call.body)["comment"] for call in proxy.calls if is_create(call)}
                wait_until(lambda: not any(job.record["comment"] in own for job in server.board.active), 15)

    with ThreadPoolExecutor(3) as pool:
        outcomes = collections.Counter(pool.map(run, range(100)))
    print(outcomes, counts)
    assert outcomes["right"] >= 70
    assert min(counts.values()) > 10


OWNER = """
import json, os, sys, time
from arctic_core import create_arctic_rl_client
client = create_arctic_rl_client(json.loads(sys.argv[1]))
if not os.fork():  # as a data loader does; it outlives its parent
    sys.stdout.close()
    time.sleep(30)
    os._exit(0)
print(flush=True)
if sys.stdin.read():
    raise RuntimeError("the reward function failed")
"""


def start_owner(server, tiny_model, url=None):
    config = json.dumps({"model_name": tiny_model()} | server.settings(url))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, "-c", OWNER, config], **pipes)


@pytest.mark.parametrize("ending", ["return", "exception", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_job_is_cancelled_however_its_owner_ends(ending, cortex_server, tiny_model):
    with start_owner(cortex_server, tiny_model) as owner:
        owner.stdout.readline()
        (job,) = cortex_server.board.active
        if isinstance(ending, signal.Signals):
            owner.send_signal(ending)
        else:
            owner.stdin.write(b"fail" if ending == "exception" else b"")
            owner.stdin.close()
        wait_until(lambda: job.status == "cancelled", timeout_s=15)


STAGES = {
    "create is on its way": (is_create, False),
    "create is not answered": (is_create, True),
    "waiting for GPUs": (lambda call: call.method == "GET" and len(call.route) == 36, True),
    "probing": (lambda call: call.route == "forward-backward", True),
}


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("stage", STAGES)
def test_an_owner_that_ends_during_start_up_leaves_no_job(stage, ending, cortex_server, tiny_model):
    applies, has_arrived = STAGES[stage]
    reached, owner_ended, known = threading.Event(), threading.Event(), set(cortex_server.board.jobs)

    def stall(call):
        reply = call.forward() if has_arrived else None
        reached.set()
        owner_ended.wait(30)
        return reply or call.forward()

    with (
        proxying(cortex_server.url, once(applies, stall)) as proxy,
        start_owner(cortex_server, tiny_model, proxy.url) as owner,
    ):
        assert reached.wait(30)
        owner.send_signal(ending)
        owner.wait(15)
        owner_ended.set()
        wait_until(
            lambda: set(cortex_server.board.jobs) != known and not cortex_server.board.active, timeout_s=15
        )


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_create_makes_exactly_one_job(loss, server, make_client, quick_polls):
    before = len(server.board.jobs)
    with proxying(server.url, once(is_create, LOSSES[loss])) as proxy:
        make_client(**server.settings(proxy.url)).shutdown()
    assert (len(server.board.jobs), server.board.active) == (before + 1, [])


def test_a_job_is_cancelled_when_its_reply_has_no_id_and_the_search_fails(server, make_client, quick_polls):
    before = len(server.board.jobs)
    without_id = once(is_create, lambda call: call.forward() and Reply())
    refusals = [Reply(403)]

    def handle(call):
        is_search = (call.method, call.path) == ("GET", PREFIX)
        return refusals.pop() if is_search and refusals else without_id(call)

    with proxying(server.url, handle) as proxy:
        with pytest.raises(BackendError, match="HTTP 403"):
            make_client(**server.settings(proxy.url))
        assert len(server.board.jobs) == before + 1
        wait_until(lambda: not server.board.active, timeout_s=15)


def test_a_create_that_the_network_repeats_leaves_no_second_job(server, make_client, quick_polls):
    with proxying(server.url, once(is_create, lambda call: call.forward() and call.forward())) as proxy:
        make_client(**server.settings(proxy.url)).shutdown()
    assert not server.board.active


def test_a_create_that_arrives_late_leaves_no_second_job(cortex_server, make_client, quick_polls):
    held = []
    with (
        proxying(cortex_server.url, once(is_create, held.append)) as proxy,
        make_client(**cortex_server.settings(proxy.url)) as remote,
    ):
        stray = cortex_server.board.get(json.loads(held[0].forward().body)["job_id"])
        wait_until(lambda: stray.status == "cancelled")
        assert reference.train(remote, 1).global_step == 1
    assert not any(b'"job_id"' in call.body for call in proxy.calls if is_create(call))


def test_the_idle_time_out_ends_only_a_job_whose_owner_is_silent(server, make_client, monkeypatch):
    real = job_registry.Job.live
    monkeypatch.setattr(
        job_registry.Job, "live", lambda job, plans, timeout_s: real(job, plans, timeout_s / 1000)
    )
    monkeypatch.setattr(job_registry, "IDLE_CHECK_INTERVAL_S", 0.05)
    silent = make_client(**server.settings())
    (silent_job,) = server.board.active
    monkeypatch.setattr(transport, "KEEP_ALIVES_PER_IDLE_TIMEOUT", 10_000)
    scoring_rewards = make_client(**server.settings())
    time.sleep(2.5)
    wait_until(lambda: silent_job.status == "terminated")
    assert reference.train(scoring_rewards, 1).global_step == 1
    with pytest.raises(BackendError, match=r"terminated \(idle for 1.8 seconds; request id [0-9a-f-]{36}\)"):
        silent.generate([[4]]).result()


def test_a_request_that_stays_pending_fails_at_its_deadline(cortex_server, make_client, quick_polls):
    with (
        proxying(cortex_server.url) as proxy,
        make_client(**cortex_server.settings(proxy.url), request_timeout_s=0.5) as remote,
    ):
        proxy.handle = lambda call: (
            Reply.of({"status": "pending"}) if "/requests/" in call.path else call.forward()
        )
        with pytest.raises(DeadlineError, match=f"generate on job {remote.jobs.sampling}"):
            remote.generate([[4]]).result()


def test_a_job_that_ends_fails_its_waiting_callers(server, make_client, quick_polls):
    remote = make_client(**server.settings())
    (job,) = server.board.active
    waiting = remote.generate([[4]], {"n": 64, "max_tokens": 1000, "ignore_eos": True})
    wait_until(lambda: job.work.pending)
    server.api.post(f"{PREFIX}/{job.id}:cancel")
    with pytest.raises(BackendError, match=f"Job {job.id} is gone: it is cancelled"):
        waiting.result(10)


@pytest.mark.parametrize("duration_s", [0.005, 0.07, 0.2, 0.33, 0.5, 1.01, 2.0])
def test_polls_close_in_on_a_repeated_op_and_stay_a_tenth_of_a_second_apart(duration_s):
    schedule = polling.PollSchedule()
    for _ in range(8):
        missed, polled = 0.0, schedule.delay("op", 0)
        while polled < duration_s:
            missed, polled = polled, polled + (schedule.delay("op", polled) or polling.MIN_INTERVAL_S)
            assert polled - missed >= 0.1 - 1e-9
        schedule.record("op", missed, polled)
    assert polled - duration_s <= 0.025
