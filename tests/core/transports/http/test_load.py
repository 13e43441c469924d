"""Late requests, outages, full disks and many open calls."""

import gc
import json
import logging
import math
import socket
import ssl
import struct
import threading
import time
from concurrent.futures import Future
from itertools import product

import httpx
import pytest
import torch
from safetensors import SafetensorError

from arctic_core import (
    BackendError,
    CheckpointError,
    DeadlineError,
    Generation,
    Op,
    OutcomeUnknownError,
    StateError,
)
from arctic_core.api.jobs import Role
from arctic_core.engine import sampler, scorer
from arctic_core.engine.checkpoint import export
from arctic_core.engine.runner import compute_thread
from arctic_core.futures import spawn
from arctic_core.server import incoming, request_table, storage
from arctic_core.transports.http import gathering
from arctic_core.transports.http.connection import rest, retries
from arctic_core.transports.http.cortex import dialect
from arctic_core.wire import frames, native
from tests.core.server.test_server import path_of
from tests.core.transports.http.test_faults import is_step, once
from tests.support import reference
from tests.support.processes import wait_until
from tests.support.servers import PREFIX, RESET, Reply, proxying

pytestmark = pytest.mark.usefixtures("quick_polls")


def is_backward(call):
    return call.route == "forward-backward" or b"forward_backward" in call.body


def holding(applies, held):
    """The network keeps the request, and its sender gets an answer that ends the op."""
    return once(applies, lambda call: held.append(call) or Reply(403))


def deliver(server, call):
    call.forward()
    wait_until(lambda: not any(job.work.pending for job in server.board.active))


def job_of(server, client):
    return server.board.get(path_of(client).rpartition("/")[2])


@pytest.mark.parametrize(
    ("server", "recovery"),
    [*product(["own", "cortex"], ["step", "load"]), ("own", "another client's load")],
    indirect=["server"],
)
def test_a_fwd_bwd_that_arrives_after_it_failed_adds_nothing(recovery, server, make_client, client):
    with proxying(server.url) as proxy, make_client(**server.settings(proxy.url)) as remote:
        saved, held = remote.save_checkpoint().result(), []
        sender = make_client(**dict(remote.reconnect_config())) if recovery.startswith("another") else remote
        proxy.handle = holding(is_backward, held)
        assert sender.fwd_bwd(reference.grouped_samples()).exception()
        if recovery == "step":
            assert "partial gradient is dropped" in str(remote.step().exception())
        else:
            remote.load_checkpoint(saved.path).result()
        deliver(server, held[0])
        reference.train(remote, 1)
        reference.train(client, 1)
        reference.assert_same_gradient(reference.last_gradient(remote), reference.last_gradient(client))


def test_on_cortex_no_step_is_taken_while_a_fwd_bwd_may_yet_arrive(cortex_server, make_client):
    with proxying(cortex_server.url) as proxy, make_client(**cortex_server.settings(proxy.url)) as remote:
        proxy.handle = lambda call: Reply(403) if is_backward(call) else call.forward()
        remote.fwd_bwd(reference.grouped_samples())
        with pytest.raises(StateError, match="may yet arrive"):
            remote.step().result()
        assert proxy.count("step") == 0


def test_a_step_that_failed_neither_runs_late_nor_leaves_its_gradient(own_server, make_client, client):
    held = []
    with (
        proxying(own_server.url, holding(is_step, held)) as proxy,
        make_client(**own_server.settings(proxy.url)) as remote,
    ):
        with pytest.raises(BackendError):
            reference.train(remote, 1)
        for each in (remote, client):
            each.fwd_bwd(reference.grouped_samples()).result()
        deliver(own_server, held[0])
        assert remote.step().result().global_step == client.step().result().global_step
        reference.assert_same_gradient(reference.last_gradient(remote), reference.last_gradient(client))


def test_on_cortex_a_repeated_step_is_noticed(cortex_server, make_client):
    with proxying(cortex_server.url) as proxy, make_client(**cortex_server.settings(proxy.url)) as remote:
        reference.train(remote, 1)
        remote.fwd_bwd(reference.grouped_samples()).result()
        deliver(cortex_server, next(filter(is_step, proxy.calls)))
        with pytest.raises(OutcomeUnknownError, match="from step 1 to 3"):
            reference.train(remote, 1)


def test_an_outage_is_waited_out_past_the_usual_patience(server, make_client, monkeypatch):
    monkeypatch.setattr(rest, "PATIENCE_S", 0)
    with proxying(server.url) as proxy, make_client(**server.settings(proxy.url)) as remote:
        for step, failure in enumerate([*map(Reply, (307, 308, 404, 409, 503)), RESET], 1):
            remote.fwd_bwd(reference.grouped_samples()).result()
            end = len(proxy.calls) + 4
            proxy.handle = lambda call, end=end, it=failure: it if len(proxy.calls) <= end else call.forward()
            assert remote.step().result().global_step == step


def test_a_missing_thing_is_reported_at_once_and_a_new_job_is_waited_for(cortex_server, make_client):
    missing = Reply.of({"message": "no such job", "code": "517601"}, 404)
    unseen = once(lambda call: call.method == "GET" and len(call.route) == 36, lambda call: missing)
    with (
        proxying(cortex_server.url, unseen) as proxy,
        make_client(**cortex_server.settings(proxy.url)) as remote,
    ):
        service, job = remote._transport._rest, path_of(remote).removeprefix(PREFIX)
        cortex_server.api.post(f"{PREFIX}{job}:cancel")
        for method, path, reply in [
            ("GET", "/another", missing),
            ("GET", "/api/v2/cortex-training/models", Reply(404)),
            ("DELETE", f"{job}/checkpoints/cp_1", Reply(404)),
            ("POST", f"{job}/operation", Reply(404)),
            ("POST", f"{job}/operation", Reply(409)),
        ]:
            route = path.rpartition("/")[2]
            before, proxy.handle = proxy.count(route), once(lambda call: True, lambda _, reply=reply: reply)
            with pytest.raises(rest.RefusedError):
                spawn(service.call(method, path)).result()
            assert proxy.count(route) == before + 1


def test_only_a_failed_certificate_check_ends_the_retries_of_a_connection():
    for cause, is_final in ((ssl.SSLCertVerificationError(), True), (ssl.SSLEOFError(), False)):
        error = httpx.ConnectError("")
        error.__context__ = cause
        assert retries.is_untrusted(error) == is_final


def test_a_block_that_ends_in_an_error_saves_its_steps_and_prunes_nothing(
    own_server, make_client, caplog, tmp_path
):
    def run(work):
        with make_client(**own_server.settings(), keep_checkpoints=1) as remote:
            work(remote)
            raise KeyError("reward")

    with pytest.raises(KeyError):
        run(lambda remote: (reference.train(remote, 1), remote.save_checkpoint(), reference.train(remote, 1)))
    (rescued,) = (tmp_path / "checkpoints").glob("step_2-*")
    assert str(rescued) in caplog.text
    loaded = []
    with pytest.raises(KeyError):
        run(lambda remote: loaded.append(remote.load_checkpoint().result().path))
    assert loaded == [str(rescued)]
    assert len(list((tmp_path / "checkpoints").glob("step_*"))) == 2


def test_a_full_disk_neither_locks_a_job_nor_keeps_it_alive(own_server, make_client, monkeypatch):
    def no_room(*_):
        raise OSError(28, "No space left on device")

    remote = make_client(**own_server.settings())
    job = job_of(own_server, remote)
    log = own_server.board.storage._folder(job.id) / "log.txt"
    log.unlink()
    log.symlink_to("/dev/full")
    with monkeypatch.context() as full:
        full.setattr(storage, "write_file", no_room)
        reference.train(remote, 1)
        with pytest.raises(CheckpointError, match="No space left"):
            remote.save_checkpoint().result()
    assert remote.save_checkpoint().result().global_step == 1
    assert not job.work.pending
    monkeypatch.setattr(storage, "write_file", no_room)
    remote.shutdown()
    wait_until(job.life.done)


def test_an_export_to_a_full_disk_is_a_checkpoint_error(client, monkeypatch, tmp_path):
    def no_room(*_):
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    monkeypatch.setattr(export, "save_file", no_room)
    with pytest.raises(CheckpointError, match="No space left"):
        client.export_hf(tmp_path / "export").result()


def test_shutdown_frees_the_weights_without_the_cycle_collector(client):
    reference.train(client, 1)
    jobs = client._transport._running.values()
    storages = [
        torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
        for job in jobs
        for parameter in job.engine.model.module.parameters()
        for tensor in (parameter, parameter.grad)
        if tensor is not None
    ]
    gc.disable()
    try:
        client.shutdown()
        compute_thread().submit(int).result()
        assert sum(not each.expired() for each in storages) == 0 < len(storages)
    finally:
        gc.enable()


def test_a_generate_past_its_deadline_stops_on_the_server(server, make_client, monkeypatch):
    monkeypatch.setattr("arctic_core.engine.runner.stalled_s", lambda: math.inf)
    remote = make_client(**server.settings())
    job, engine = job_of(server, remote), job_of(server, remote).target("training").engine
    remote._transport.config = remote.config.replace(request_timeout_s=0.5)
    with pytest.raises(DeadlineError):
        remote.generate([[4]], {"n": 512, "max_tokens": 1000, "ignore_eos": True}).result()
    wait_until(lambda: not job.work.pending and not engine._running[Role.SAMPLING].engine.busy, 10)
    assert " cancelled in " in job.storage.tail_log(job.id, 0, 1000)["entries"][-1]["_raw"]


def test_a_cancelled_jobs_batch_stops_between_micro_batches(own_server, make_client, monkeypatch):
    remote = make_client(**own_server.settings(), max_tokens_per_micro_batch=16)
    job, real, passes, ended = (
        job_of(own_server, remote),
        scorer.Scorer._predicting_states,
        [],
        threading.Event(),
    )
    monkeypatch.setattr(
        scorer.Scorer, "_predicting_states", lambda *given: (passes.append(ended.wait(30)), real(*given))[1]
    )
    training = remote.fwd_bwd(reference.grouped_samples())
    wait_until(lambda: job.work.pending)
    own_server.api.post(f"{PREFIX}/{job.id}:cancel")
    wait_until(job.life.done)
    ended.set()
    compute_thread().submit(int).result()
    assert isinstance(training.exception(), BackendError)
    assert len(passes) <= 1


def test_replies_text_stays_out_of_the_frames_header():
    replies = [
        Generation([1, 2], [-1.0, -2.0], text, "stop", 3) for text in ("é🙂" * 9000, None, "", "\ud800x")
    ]
    frame = frames.encode(native.pack_result(Op.GENERATE, replies))
    assert len(frame[0]) < 1000
    assert native.unpack_result(Op.GENERATE, frames.decode(b"".join(frame))[0]) == replies


def test_results_that_nobody_has_read_outlast_those_that_were(own_server, make_client, monkeypatch):
    monkeypatch.setattr(request_table, "KEPT_RESULT_BYTES", 1)
    monkeypatch.setattr(request_table, "RESULT_CHUNK_BYTES", 8300)
    remote = make_client(**own_server.settings())
    monkeypatch.setattr(type(remote._transport._dialect), "generate_limits", (1 << 20, 4))
    replies = remote.generate([[4]], {"n": 16, "max_tokens": 8, "ignore_eos": True}).result()
    assert [len(reply.token_ids) for reply in replies] == [8] * 16


def test_hostile_headers_and_stalled_bodies_are_refused(own_server, make_client, monkeypatch):
    job = path_of(make_client(**own_server.settings()))
    monkeypatch.setattr(frames, "MAX_PARSED_BYTES", 100_000)
    objects = json.dumps([{}] * 1000)
    hidden = json.dumps({"__metadata__": {"dss": objects}}).replace("{}, ", r"\u007b}\u002c")
    for text in (objects.encode(), hidden.encode()):
        reply = own_server.api.post(f"{job}/arctic", content=struct.pack("<Q", len(text)) + text)
        assert (reply.status_code, "too many values" in reply.text) == (400, True)

    monkeypatch.setattr(incoming, "STALLED_BODY_S", 0.05)
    with socket.create_connection(("127.0.0.1", own_server.api.base_url.port), timeout=30) as stalled:
        headers = {"Host": "127.0.0.1", "Content-Length": 9, **own_server.api.headers}
        lines = [f"POST {job}/step HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        stalled.sendall("\r\n".join([*lines, "", "{"]).encode())
        with stalled.makefile("rb") as answer:
            assert answer.read().startswith(b"HTTP/1.1 408")


def test_the_servers_own_fault_is_a_500_with_a_traceback(own_server, make_client, monkeypatch, caplog):
    remote = make_client(**own_server.settings())
    monkeypatch.setattr(request_table.Work, "report", lambda *_, **__: None.size)
    with pytest.raises(BackendError, match="The server failed"):
        remote.wake_training().result()
    assert any(record.exc_info and record.levelno == logging.ERROR for record in caplog.records)
    assert own_server.api.post(f"{path_of(remote)}/load", json={}).status_code == 400


def test_open_calls_share_their_polls_and_each_gets_its_own_reply(server, make_client, monkeypatch):
    open_calls: list[tuple[Future, list]] = []
    with proxying(server.url) as proxy, make_client(**server.settings(proxy.url)) as remote:
        monkeypatch.setattr(dialect, "FEW_REQUESTS", 0)
        monkeypatch.setattr(dialect, "WAIT_SHARE", 4)
        monkeypatch.setattr(
            sampler.Sampler, "start", lambda _, rows, future: open_calls.append((future, rows))
        )
        calls = []
        for index in range(120):
            calls.append(remote.generate([[4]], {"max_tokens": index + 1}))
            time.sleep(3 * gathering.WINDOW_S)  # so that it does not leave with the next
        wait_until(lambda: sum(len(rows) for _, rows in open_calls) == len(calls))
        before = len(proxy.calls)
        remote.fwd_bwd(reference.grouped_samples()).result()
        assert remote.step().result().global_step == 1
        if server.board.options.cortex_only:
            assert len(open_calls) < len(calls) / 2
        else:
            assert len(proxy.calls) - before < 20
        for future, rows in open_calls:
            future.set_result(
                [Generation([1] * row.max_tokens, [0.0] * row.max_tokens, "", "stop", 0) for row in rows]
            )
        assert [len(call.result(30)[0].token_ids) for call in calls] == list(range(1, 121))
