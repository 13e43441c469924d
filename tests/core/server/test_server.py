import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from arctic_core import ConfigError, PPOLoss
from arctic_core.cli import main
from arctic_core.server import app, request_table
from arctic_core.transports.http.cortex import payloads
from arctic_core.wire import chunks, frames
from tests.support import reference
from tests.support.processes import wait_until
from tests.support.servers import PREFIX, serving

pytestmark = pytest.mark.usefixtures("quick_polls")


def test_snowflakes_sdk_drives_the_server(server, peer, tiny_model, tmp_path):
    seen = peer("sdk_tour.py", server.url, tiny_model())
    model, row = reference.load(tiny_model()), [4, 5, 6, 7, 8, 9, 10]
    assert seen["sub_jobs"] == [f"{seen['job']}:sampling:0", f"{seen['job']}:training:0"]
    assert (seen["in_use"], seen["listed"], seen["status"]) == (2, True, "cancelled")
    assert seen["first"][0] == [pytest.approx(-reference.logprobs(model, row)[1:].mean().item(), abs=1e-4), 1]
    assert seen["first"][-1][0] < seen["first"][0][0] / 4
    assert seen["before"] == seen["unsynced"]
    assert (
        seen["after"][0]["token_ids"]
        == seen["served"][0]["token_ids"]
        == row[3:]
        != seen["before"][0]["token_ids"]
    )
    assert seen["again"] == seen["second"]
    exported = reference.logprobs(reference.load(tmp_path / "export"), row).detach().roll(-1)
    np.testing.assert_allclose(seen["forward"][0], exported, atol=1e-4)
    assert seen["checkpoints"] == [["weights-only", 10]]
    assert seen["events"] == ["result", "result", "done"]
    assert sum(" step " in line for line in seen["logs"]) == 12


def job_body(model, **changes):
    block = {"optimizer": {"lr": 0.1}, "max_seq_len": 64, "train_batch_size": 1, "n_gpus": 1}
    return {
        "sub_job_configs": [{"job_type": "training", "model_name": model, "training_config": block}],
        **changes,
    }


def test_web_pages_and_foreign_host_names_are_refused(own_server):
    assert own_server.api.get(PREFIX).status_code == 200
    for headers in ({"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "rebound.example:8000"}):
        assert own_server.api.post(PREFIX, headers=headers, content="{}").status_code == 403
    assert "access-control-allow-origin" not in own_server.api.options(PREFIX).headers


def test_a_token_is_required_when_set_and_off_loopback(tmp_path, make_client, monkeypatch, capsys):
    assert main(["serve", "--host", "0.0.0.0", "--data-dir", str(tmp_path / "unused")]) == 2
    assert "Set ARCTIC_RL_TOKEN" in capsys.readouterr().err
    with serving(tmp_path / "data", token="a-long-enough-secret") as server:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert server.api.get(PREFIX, headers=headers).status_code == 401
        monkeypatch.setenv("ARCTIC_RL_TOKEN", "a-long-enough-secret")
        with make_client(**server.settings()) as client:
            assert reference.load(client.export_hf(tmp_path / "export").result().path)


def test_only_allowed_models_are_loaded(tmp_path, tiny_model, monkeypatch):
    shutil.copytree(tiny_model(), tmp_path / "private" / "model")
    monkeypatch.chdir(tmp_path)
    for models in ((), (tiny_model(),)):
        with serving(tmp_path / "data", models=models) as server:
            for name in (
                str(tmp_path / "private" / "model"),
                "private/model",
                "../x",
                "~/x",
                f"{tiny_model()}/..",
            ):
                assert "is not allowed here" in server.api.post(PREFIX, json=job_body(name)).json()["message"]
            assert server.api.post(PREFIX, json=job_body(tiny_model())).status_code == (
                200 if models else 400
            )


def test_a_models_own_code_is_never_run(own_server, tiny_model, tmp_path):
    folder = Path(shutil.copytree(tiny_model(), tmp_path / "model"))
    (folder / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    custom = {"model_type": "custom", "auto_map": {"AutoConfig": "code.C", "AutoModelForCausalLM": "code.M"}}
    (folder / "config.json").write_text(json.dumps(custom))
    for key in ("trust_remote_code", "checkpoint_path", "model_name"):
        refused = own_server.api.post(PREFIX, json=job_body(str(folder), arctic_config={key: "1"}))
        assert "arctic_config may not set" in refused.json()["message"]
    job_id = own_server.api.post(PREFIX, json=job_body(str(folder))).json()["job_id"]
    assert own_server.api.get(f"{PREFIX}/{job_id}?wait=20").json()["status"] == "failed"
    assert not (tmp_path / "ran").exists()


def path_of(client):
    return f"{PREFIX}/{client.jobs.training.partition(':')[0]}"


def post_frame(server, path, value, max_bytes=1 << 20):
    (chunk, *_) = chunks.split(frames.encode(value), "request_chunk", max_bytes, "fwd-bwd")
    return server.api.post(path, content=b"".join(chunk))


def test_requests_stay_inside_the_data_folder(own_server, make_client, tiny_model, tmp_path):
    client = make_client(**own_server.settings())
    api, job = own_server.api, path_of(client)
    assert api.post(PREFIX, json=job_body(tiny_model(), job_id="../outside")).status_code == 400
    for op in ("save_checkpoint", "export_hf", "load_checkpoint", "delete_checkpoint"):
        value = {"op": op, "sub_job_id": client.jobs.training, "body": {"path": str(tmp_path / "outside")}}
        assert post_frame(own_server, f"{job}/arctic", value).status_code == 400
    request = api.post(f"{job}/load", json={"checkpoint_id": "../..", "source_job_id": ".."}).json()[
        "request_id"
    ]
    assert "no job or checkpoint of that name" in api.get(f"{job}/requests/{request}?wait=20").json()["error"]
    assert api.delete(f"{job}/checkpoints/%2e%2e").status_code == 404
    assert not (tmp_path / "outside").exists()

    client.save_checkpoint().result()
    checkpoint = api.get(f"{job}/checkpoints").json()["checkpoints"][0]["checkpoint_id"]
    file = api.post(f"{job}/checkpoints/{checkpoint}:export").json()["files"][0]
    assert len(api.get(file["url"]).content) == file["size_bytes"]
    for forged in (
        file["url"].replace(file["filename"], "..%2Fcheckpoint.json"),
        file["url"].replace("expires=", "expires=9"),
    ):
        assert api.get(forged).status_code == 403


def test_limits_are_refused_and_the_job_carries_on(own_server, make_client, monkeypatch):
    client = make_client(**own_server.settings())
    api, job = own_server.api, path_of(client)
    monkeypatch.setattr(app, "MAX_POST_BYTES", 100_000)
    assert api.post(f"{job}/generate", content=b"x" * 100_001).status_code == 413
    assert api.post(f"{job}/generate", content=iter([b"x" * 60_000] * 2)).status_code == 413
    for body in (
        "[" * 500_000,
        '{"a":' * 70 + "1" + "}" * 70,
        "[]",
        '{"learning_rate": "fast"}',
        '{"learning_rate": NaN}',
    ):
        assert api.post(f"{job}/step", content=body).status_code == 400
    assert api.post(f"{job}/generate", content=b"\x80\x04pickle").status_code == 400
    uploads = [
        post_frame(own_server, f"{job}/forward-backward", np.zeros(900), 8300).status_code for _ in range(9)
    ]
    assert uploads == [200] * 8 + [429]
    assert reference.train(client, 1).global_step == 1


def test_a_chunk_group_or_request_key_runs_once(own_server, make_client, client, monkeypatch):
    remote = make_client(**own_server.settings())
    api, job = own_server.api, path_of(remote)
    payload = payloads.grpo_payload(PPOLoss().batch(reference.grouped_samples()), PPOLoss(), 1.0, 1)
    first, *rest = map(b"".join, chunks.split(frames.encode(payload), "request_chunk", 12_000, "fwd-bwd"))
    assert (
        api.post(f"{job}/forward-backward", content=rest[0]).json()["code"] == "chunk_group_restart_required"
    )
    replies = [
        api.post(f"{job}/forward-backward", content=chunk).json()
        for chunk in (first, first, *rest, first, *rest)
    ]
    assert len({reply["request_id"] for reply in replies if "request_id" in reply}) == 1
    steps = [api.post(f"{job}/step", json={}, headers={"Idempotency-Key": "k"}).json() for _ in range(2)]
    assert steps[0] == steps[1]
    assert (
        api.post(f"{job}/step", json={"learning_rate": 1}, headers={"Idempotency-Key": "k"}).status_code
        == 409
    )
    reference.train(client, 1)
    reference.assert_same_gradient(reference.last_gradient(remote), reference.last_gradient(client))

    monkeypatch.setattr(request_table, "KEPT_UNREAD", 1)
    remote.wake_training().result()
    assert api.post(f"{job}/step", json={}, headers={"Idempotency-Key": "k"}).status_code == 410


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda p: p["kwargs"].update(attention_mask=p["kwargs"]["attention_mask"][:, ::-1]),
            "on the right only",
        ),
        (
            lambda p: p["context"].update(loss_mask=np.roll(p["context"]["loss_mask"], 1, 1)),
            "about token i + 1",
        ),
        (lambda p: p["kwargs"].update(labels=p["kwargs"]["input_ids"]), "labels must be token i + 1"),
        (
            lambda p: p["kwargs"].update(input_ids=p["kwargs"]["input_ids"] * 100),
            "outside the model's vocabulary",
        ),
        (lambda p: p["processing"]["config"].update(use_sapo_loss=True), "Unknown key 'use_sapo_loss'"),
        (lambda p: p["processing"].update(loss_fn="os.system"), "is not a registered"),
        (lambda p: p["context"].update(dp_size=7), "disagree"),
        (lambda p: p["context"].pop("advantages"), "needs advantages"),
    ],
)
def test_the_services_payload_rules_are_enforced(edit, message, cortex_server, make_client):
    client = make_client(**cortex_server.settings(), sampling_gpus=0)
    payload = payloads.grpo_payload(PPOLoss().batch(reference.grouped_samples()), PPOLoss(), 1.0, 1)
    edit(payload)
    reply = post_frame(cortex_server, f"{path_of(client)}/forward-backward", payload)
    assert (reply.status_code, reply.json()["code"]) == (400, "517602")
    assert message in reply.json()["message"]


def test_cortex_only_has_no_extension(cortex_server, make_client, tiny_model, monkeypatch):
    api, job = cortex_server.api, path_of(make_client(**cortex_server.settings()))
    assert "arctic_" not in api.get(f"{PREFIX}/capacity").text + api.get(job).text.replace(tiny_model(), "")
    assert api.get(f"{job}/finished").status_code == 404
    assert api.post(f"{job}/arctic").status_code == 404
    assert api.post(PREFIX, json=job_body(tiny_model(), arctic_config={})).status_code == 400
    assert api.post(PREFIX, json=job_body(tiny_model(), idle_timeout_seconds=5)).status_code == 400
    steps = [api.post(f"{job}/step", json={}, headers={"Idempotency-Key": "k"}).json() for _ in range(2)]
    assert steps[0] != steps[1]

    monkeypatch.setattr(app, "MAX_CORTEX_RESULT_BYTES", 100)
    request = api.post(f"{job}/generate", content=b"".join(frames.encode({"prompts": [[4]]}))).json()[
        "request_id"
    ]
    wait_until(lambda: api.get(f"{job}/requests/{request}").status_code == 429)


def test_checkpoints_survive_a_killed_server(tiny_model, make_client, tmp_path):
    def start():
        command = [
            Path(sys.executable).with_name("arctic-rl"),
            "serve",
            "--port",
            "0",
            "--model",
            tiny_model(),
        ]
        process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
        return process, re.fullmatch(r"Serving on (http://127\.0\.0\.1:\d+)\n", process.stdout.readline())[1]

    process, url = start()
    with process:
        try:
            with make_client(comm_protocol="http", url=url) as client:
                reference.train(client, 2)
                saved, state = client.save_checkpoint().result(), reference.saved_state(client)
            left_running = httpx.post(url + PREFIX, json=job_body(tiny_model()), trust_env=False).json()[
                "job_id"
            ]
            with (
                pytest.raises(ConfigError, match="Another server is using"),
                serving(tmp_path / "arctic-server"),
            ):
                pass
        finally:
            process.kill()
    with serving(tmp_path / "arctic-server") as server, make_client(**server.settings()) as client:
        assert (
            server.api.get(f"{PREFIX}/{left_running}").json()["reason_details"] == "the server was restarted"
        )
        assert client.load_checkpoint().result() == saved
        reference.assert_same_state(reference.saved_state(client), state)
    assert os.stat(tmp_path / "arctic-server").st_mode & 0o077 == 0
