"""Which checkpoints a run resumes from, replaces and prunes. Every store must answer alike."""

import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from arctic_core import CheckpointError, create_arctic_rl_client, folders
from tests.support import reference
from tests.support.processes import wait_until
from tests.support.servers import serving

pytestmark = pytest.mark.usefixtures("quick_polls")


@pytest.fixture(params=["local", "own", "cortex"])
def store(request):
    return None if request.param == "local" else request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def start(make_client, store):
    def start(model=None, **settings):
        return make_client(model, sampling_gpus=0, **settings, **(store.settings() if store else {}))

    return start


@pytest.fixture
def num_stored(store, tmp_path):
    """How many sets of tensors this test has left, wherever they are."""
    before = set(store.board.jobs) if store else set()

    def count():
        if store is None:
            return len(list(tmp_path.rglob("model-*")))
        jobs = store.board.options.data_dir / "jobs"
        return sum(len(list(jobs.glob(f"{job}/checkpoints/*"))) for job in set(store.board.jobs) - before)

    return count


def save_steps(client, count, first=0):
    saved = []
    for step in range(first, first + count):
        reference.train(client, 1, first=step)
        saved.append(Path(client.save_checkpoint().result().path))
    return saved


def names(root):
    return {each.name for each in root.iterdir()}


def test_a_branch_neither_replaces_nor_prunes_its_parents_checkpoints(start, num_stored):
    parent = start()
    first, second = save_steps(parent, 2)
    expected = reference.saved_state(parent)
    for origin in (first, second):
        branch = start(keep_checkpoints=1)
        branch.load_checkpoint(origin).result()
        save_steps(branch, 2, first=5)
    assert num_stored() == 4
    parent.load_checkpoint(second).result()
    reference.assert_same_state(reference.saved_state(parent), expected)


def test_a_client_that_goes_back_keeps_its_later_checkpoints(start):
    client = start()
    first, second = save_steps(client, 2)
    client.load_checkpoint(first).result()
    (again,) = save_steps(client, 1, first=5)
    assert names(first.parent) == {first.name, second.name, again.name}
    assert client.load_checkpoint().result().path == str(again)


def test_a_resumed_run_prunes_what_it_saved_before(start, num_stored):
    for attempt in range(3):
        client = start(keep_checkpoints=2)
        if attempt:
            assert client.load_checkpoint().result().global_step == 2 * attempt
        kept = save_steps(client, 2)
        client.save_checkpoint().result()  # once more at the same step
    assert names(kept[0].parent) == {each.name for each in kept}
    assert num_stored() == 2


def test_a_resume_passes_over_the_checkpoints_of_another_model_or_adapter(start, tiny_model):
    (own,) = save_steps(start(), 1)
    others = save_steps(start(tiny_model(initializer_range=0.1)), 2) + save_steps(start(lora={"rank": 2}), 2)
    resumed = start(keep_checkpoints=1)
    assert resumed.load_checkpoint().result().path == str(own)
    (kept,) = save_steps(resumed, 1)
    assert names(own.parent) == {each.name for each in (*others, kept)}
    for weights_only in (False, True)[: 1 + (resumed.config.backend == "onprem")]:
        with pytest.raises(CheckpointError, match=r"its model is '.*llama\d+', and this run's is"):
            resumed.load_checkpoint(others[0], weights_only=weights_only).result()
    with pytest.raises(CheckpointError, match="has alpha=16, and this run's has 4"):
        start(lora={"rank": 2, "alpha": 4}).load_checkpoint(others[-1]).result()


def test_of_two_runs_of_one_model_the_later_is_loaded_and_neither_is_pruned(start):
    earlier, later = save_steps(start(), 2), save_steps(start(), 1)
    client = start(keep_checkpoints=1)
    assert client.load_checkpoint().result().path == str(later[0])
    _, kept = save_steps(client, 2)
    assert names(kept.parent) == {each.name for each in (*earlier, *later, kept)}


def test_a_model_is_known_by_its_files_and_not_by_its_path(make_client, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    saved = make_client(model, lora={"rank": 2}).save_checkpoint().result()
    moved = model.rename(tmp_path / "moved")
    assert make_client(moved, lora={"rank": 2}).load_checkpoint().result() == saved

    weights = load_file(shutil.copytree(moved, model) / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] + torch.tensor(0.1)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(CheckpointError, match="its model had other weights"):
        make_client(model, lora={"rank": 2}).load_checkpoint().result()


def test_an_unreadable_record_blocks_only_its_own_checkpoint(start, caplog):
    client = start(keep_checkpoints=3)
    broken, _, latest = save_steps(client, 3)
    next(broken.glob("*.json")).write_text("")
    assert start().load_checkpoint().result().path == str(latest)
    assert broken.name in caplog.text
    with pytest.raises(CheckpointError, match="Cannot read"):
        client.load_checkpoint(broken).result()
    assert len(names(save_steps(client, 2)[0].parent)) == 1 + 3


def test_saving_over_a_checkpoint_frees_it_unless_a_copy_needs_it(start, num_stored, tmp_path):
    client, latest = start(), tmp_path / "latest"
    for step in range(4):
        reference.train(client, 1)
        client.save_checkpoint(latest).result()
        if step == 1:
            best = shutil.copytree(latest, tmp_path / "best")
    assert num_stored() == 2
    assert [client.load_checkpoint(each).result().global_step for each in (best, latest)] == [2, 4]
    for folder in (latest, best):
        client.delete_checkpoint(folder).result()
    assert (num_stored(), names(tmp_path)) == (0, set())


def killed_at(function, config, op):
    """Runs `op` in a process that is killed as it first calls `function`."""
    process = multiprocessing.get_context("spawn").Process(target=_die_at, args=(function, config, op))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def _die_at(function, config, op):
    client = create_arctic_rl_client(config)
    client.load_checkpoint().result()
    reference.train(client, 1)
    pytest.MonkeyPatch().setattr(function, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    getattr(client, op[0])(*op[1:]).result()


@pytest.mark.parametrize(
    ("store", "function"),
    [
        ("local", "arctic_core.engine.checkpoint.store.Manifest.write"),
        ("own", "arctic_core.checkpoints.Catalogue.new_record"),
        ("cortex", "arctic_core.checkpoints.Record.write"),
    ],
    indirect=["store"],
)
def test_the_next_save_clears_what_a_killed_save_has_left(function, start, num_stored):
    client = start(keep_checkpoints=1)
    save_steps(client, 1)
    killed_at(function, client.config, ["save_checkpoint"])
    assert num_stored() == 2
    resumed = start(keep_checkpoints=1)
    assert resumed.load_checkpoint().result().global_step == 1
    _, kept = save_steps(resumed, 2)
    assert (num_stored(), names(kept.parent)) == (1, {kept.name})


def test_only_abandoned_drafts_are_cleared(client, tmp_path):
    (tmp_path / f".notes-{'0' * 32}.tmp").mkdir()
    with folders.draft(tmp_path, "crashed", stays=True) as crashed:
        (crashed / "model.safetensors").touch()
    with folders.draft(tmp_path, "in use") as in_use:
        client.export_hf(tmp_path / "export").result()
        assert in_use.exists()
    assert names(tmp_path) == {"export", f".notes-{'0' * 32}.tmp"}


def test_a_server_clears_unfinished_saves_and_passes_over_bad_records(make_client, tmp_path, monkeypatch):
    (data := tmp_path / "server").mkdir()
    with serving(data) as server:
        client = make_client(sampling_gpus=0, **server.settings())
        save_steps(client, 2)
        (job,) = server.board.active
        stored = server.board.options.data_dir / "jobs" / job.id / "checkpoints"
        older, newer = (stored / each["checkpoint_id"] for each in server.board.storage.checkpoints(job.id))

        def cancel_the_job(*_):
            job.life.get_loop().call_soon_threadsafe(job.end, "cancelled")
            wait_until(lambda: job.status == "cancelled")
            return "0"

        with monkeypatch.context() as patch:
            patch.setattr("arctic_core.engine.checkpoint.store.checksum", cancel_the_job)
            assert client.save_checkpoint().exception()
            wait_until(lambda: names(stored) == {older.name, newer.name})
        client.shutdown()

    shutil.copytree(older / "files", stored / "cp_killed" / "files")
    (older / "checkpoint.json").write_text("")
    (stored.parents[1] / "other").mkdir()
    (stored.parents[1] / "other" / "job.json").write_text(json.dumps([]))
    with serving(data) as server, make_client(sampling_gpus=0, **server.settings()) as client:
        assert names(stored) == {older.name, newer.name}
        assert [each["checkpoint_id"] for each in server.board.storage.checkpoints(job.id)] == [newer.name]
        assert client.load_checkpoint().result().global_step == 2
