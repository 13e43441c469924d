"""The job commands, against the real server."""

import json
import threading

import pytest

from arctic_core.cli import main
from tests.support import reference
from tests.support.servers import Reply, proxying


@pytest.fixture
def ask(server, capsys):
    def run(*words, status=0, url=None):
        assert main([*map(str, words), "--url", url or server.url]) == status
        shown = capsys.readouterr()
        return json.loads(shown.out) if "--json" in words else shown.err if status else shown.out

    return run


def test_a_jobs_life(server, ask, make_client, quick_polls, tiny_model, tmp_path, monkeypatch):
    client = make_client(**server.settings())
    reference.train(client, 1)
    client.save_checkpoint().result()
    job = client.jobs.training.partition(":")[0]
    (row,) = (line.split() for line in ask("jobs", "list", "--status", "RUNNING").splitlines() if job in line)
    assert (row[1], row[3:]) == ("running", ["2", tiny_model()])
    assert client.jobs.sampling in ask("jobs", "show", job)
    assert ask("capacity", "--json")["in_use_gpus"] >= 2
    assert "no limit" in ask("capacity")

    (checkpoint,) = ask("checkpoints", "list", job, "--json")
    name = checkpoint["checkpoint_id"]
    assert ask("checkpoints", "list", job).splitlines()[1].split()[:3] == [name, "1", "resumable"]
    assert "arctic_checkpoint.json" in ask("checkpoints", "download", job, name, tmp_path / "copy")
    assert make_client().load_checkpoint(tmp_path / "copy").result().global_step == 1
    assert "not empty" in ask("checkpoints", "download", job, name, tmp_path / "copy", status=1)
    ask("checkpoints", "delete", job, name)
    assert "has no checkpoint" in ask("checkpoints", "delete", job, name, status=1)

    assert "job running" in ask("logs", job, "--sub-job", "sampling")
    assert f"It has {client.jobs.sampling}" in ask("logs", job, "--sub-job", "critic", status=2)
    monkeypatch.setattr("arctic_core.cli.job_commands.FOLLOW_INTERVAL_S", 0.02)
    threading.Timer(0.3, client.shutdown).start()
    followed = ask("logs", job, "--follow")
    if server.board.options.cortex_only:
        assert " save " in followed
        assert f"cortex-training download-log {job}" in ask("logs", job, status=1)
    else:
        assert "job cancelled" in followed.splitlines()[-1]
        assert ask("logs", job) == followed
    assert ask("jobs", "cancel", job, "--json") == {"job_id": job, "status": "cancelled"}


def test_mistakes_have_their_own_status(ask, capsys):
    assert "no job 'nope'" in ask("jobs", "show", "nope", status=1)
    assert "Give an id" in ask("jobs", "cancel", "..", status=2)
    assert main(["jobs", "list"]) == 2
    assert "--host, --database and --url" in capsys.readouterr().err


def test_a_servers_text_is_shown_as_text(server, ask):
    nasty = "[red]x[/red]\x1b]0;title\x07\x1b[2J\u202e\nrow"
    reply = {"jobs": [{"job_id": nasty, "reason": nasty}], "entries": [{"_raw": nasty}], "eof": True}
    reply["sub_jobs"] = [{"sub_job_id": "job:training:0"}]
    with proxying(server.url, lambda _: Reply.of(reply)) as proxy:
        table, log = ask("jobs", "list", url=proxy.url), ask("logs", "any", url=proxy.url)
        assert ask("jobs", "list", "--json", url=proxy.url) == reply["jobs"]
    assert len(table.splitlines()) == 2
    for shown in (table, log):
        assert r"[red]x[/red]\x1b]0;title\x07\x1b[2J\u202e" in shown


def test_plugins_are_listed(capsys):
    assert main(["plugins", "--json"]) == 0
    assert {"kind": "framework", "name": "verl", "plugin": "arctic_plugins.verl.launcher"} in json.loads(
        capsys.readouterr().out
    )
