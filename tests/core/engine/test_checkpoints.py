import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer, GenerationConfig

from arctic_core import CheckpointError, create_arctic_rl_client
from arctic_core.engine.checkpoint import store
from arctic_core.engine.distributed.shards import Shards
from tests.support import reference
from tests.support.processes import in_new_process

PROMPT, PARAMS = [5, 9, 14], {"n": 2, "max_tokens": 12}
OPTIMIZER = {"lr": 1e-2, "weight_decay": 0.1, "schedule": "cosine", "warmup_steps": 2, "total_steps": 8}


def rl_steps(client, count):
    """Trains on what it samples, so that a lost random state shows in the weights."""
    for _ in range(count):
        replies = client.generate([PROMPT], PARAMS).result()
        client.fwd_bwd(
            [reference.make_sample(np.random.default_rng(0), PROMPT, out.token_ids) for out in replies]
        )
        client.step()
        client.sync_weights()
        client.generate([PROMPT], PARAMS).result()


def resume(config, source, target, weights_only):
    with create_arctic_rl_client(config) as client:
        client.load_checkpoint(source, weights_only=weights_only).result()
        rl_steps(client, 2)
        return client.save_checkpoint(target).result().global_step


def test_resuming_in_a_new_process_equals_an_unbroken_run(make_client, tmp_path):
    client = make_client(optimizer=OPTIMIZER, seed=7)
    rl_steps(client, 3)
    saved = client.save_checkpoint().result()
    rl_steps(client, 2)
    unbroken = reference.saved_state(client)

    assert in_new_process(resume, client.config.replace(seed=8), saved.path, tmp_path / "resumed", False) == 5
    client.load_checkpoint(tmp_path / "resumed")
    reference.assert_same_state(reference.saved_state(client), unbroken)

    assert resume(client.config, saved.path, tmp_path / "weights", True) == 2
    client.load_checkpoint(tmp_path / "weights")
    assert not np.allclose(
        reference.saved_state(client)["lm_head.weight"], unbroken["lm_head.weight"], atol=1e-4
    )


def test_the_first_rollout_after_a_load_uses_the_restored_weights(make_client):
    first, second = make_client(), make_client()
    reference.train(first, 2)
    assert second.load_checkpoint(first.save_checkpoint().result().path).result().global_step == 2
    reply, _ = second.generate([PROMPT], PARAMS).result()
    (scored,) = (
        first.fwd_no_grad([reference.make_sample(np.random.default_rng(0), PROMPT, reply.token_ids)])
        .result()
        .logprobs
    )
    assert reply.weight_version == 2
    np.testing.assert_allclose(reply.logprobs, scored[len(PROMPT) :], atol=1e-4)


@pytest.mark.parametrize("fault", [OSError("No space left on device"), SystemExit])
@pytest.mark.parametrize("over_the_old_one", [False, True])
def test_a_save_cut_short_leaves_the_previous_checkpoint(fault, over_the_old_one, make_client, monkeypatch):
    """`SystemExit` skips the clean-up, as a killed process would."""
    client = make_client(keep_checkpoints=1)
    reference.train(client, 1)
    saved, state = client.save_checkpoint().result(), reference.saved_state(client)
    reference.train(client, 1)
    real = store.save_file

    def fail_on_the_second_file(tensors, file):
        if file.name.startswith("optimizer"):
            raise fault
        real(tensors, file)

    with monkeypatch.context() as patch:
        patch.setattr(store, "save_file", fail_on_the_second_file)
        own, parts = store.CheckpointStore(client.config, Shards()), {"model": {}, "optimizer": {}}
        with pytest.raises(SystemExit if fault is SystemExit else CheckpointError):
            own.save(saved.path if over_the_old_one else None, parts, 2, None)
    assert client.load_checkpoint().result() == saved
    reference.assert_same_state(reference.saved_state(client), state)
    client.save_checkpoint(saved.path).result()
    assert len(list(Path(saved.path).iterdir())) == 3


def test_pruning_spares_everything_but_this_runs_own_files(make_client):
    client, neighbour = make_client(keep_checkpoints=1), make_client()
    first = Path(client.save_checkpoint().result().path)
    spared = [
        Path(neighbour.save_checkpoint().result().path),
        Path(client.save_checkpoint(first.with_name("best")).result().path),
        shutil.copytree(first, first.with_name(f"{first.name}-backup")),
        shutil.copytree(first, first.with_name("step_0")),
    ]
    (first / "notes.txt").write_text("mine")
    folders = []
    for _ in range(2):
        reference.train(client, 1)
        folders.append(Path(client.save_checkpoint().result().path))
    assert [file.name for file in first.iterdir()] == ["notes.txt"]
    assert [folder.exists() for folder in folders] == [False, True]
    assert [client.load_checkpoint(folder).result().global_step for folder in spared] == [0] * 4


def test_a_checkpoint_is_versioned_json_and_safetensors_where_it_was_asked_for(client, tmp_path):
    saved = client.save_checkpoint(tmp_path / "here").result()
    assert saved.path == str(tmp_path / "here")
    assert not Path(client.config.checkpoint_path).exists()
    assert sorted(file.suffix for file in Path(saved.path).iterdir()) == [
        ".json",
        ".safetensors",
        ".safetensors",
    ]
    assert json.loads(Path(saved.path, "arctic_checkpoint.json").read_text())["format_version"] == 3


def rewrite_manifest(folder, **changes):
    file = folder / "arctic_checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-3] ^= 1
    file.write_bytes(content)


def truncate(folder):
    (file,) = folder.glob("optimizer-*")
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "Cannot read .*optimizer"),
        (lambda folder: next(folder.glob("model-*")).unlink(), "Cannot read .*model"),
        (lambda folder: (folder / "arctic_checkpoint.json").write_text("{"), "Cannot read .*json"),
        (lambda folder: rewrite_manifest(folder, format_version=4), "format version is 4"),
        (lambda folder: rewrite_manifest(folder, global_step=7), "json: it is damaged"),
        (lambda folder: rewrite_manifest(folder, checksum=None), "json: it is damaged"),
        (lambda folder: flip_a_bit(*folder.glob("model-*")), "model.*: it is damaged"),
        (lambda folder: flip_a_bit(*folder.glob("optimizer-*")), "optimizer.*: it is damaged"),
        (lambda folder: next(folder.glob("model-*")).write_bytes(b""), "Cannot read .*model"),
        (lambda folder: rewrite_manifest(folder, save_id="../../other"), "save_id"),
        (shutil.rmtree, "no checkpoint in"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(damage, message, client):
    reference.train(client, 1)
    folder = Path(client.save_checkpoint().result().path)
    reference.train(client, 1)
    before = reference.saved_state(client)
    damage(folder)
    with pytest.raises(CheckpointError, match=message):
        client.load_checkpoint(folder).result()
    reference.assert_same_state(reference.saved_state(client), before)


def test_another_models_checkpoint_is_refused(client, make_client, tiny_model):
    saved = make_client(tiny_model(intermediate_size=40)).save_checkpoint().result()
    with pytest.raises(CheckpointError, match=r"wrong shape: model\.layers\.0\.mlp"):
        client.load_checkpoint(saved.path).result()


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_oss"])
def test_an_export_loads_in_transformers(architecture, make_client, tiny_model, tmp_path):
    client = make_client(tiny_model(architecture, generation={"top_k": 1, "eos_token_id": [0, 1]}))
    reference.train(client, 1)
    folder = client.export_hf(tmp_path / "deep" / "export").result().path
    sample = reference.grouped_samples()[4]
    expected = (
        reference.logprobs(reference.load(folder), sample.token_ids).detach().numpy() * sample.loss_mask
    )
    np.testing.assert_allclose(client.fwd_no_grad([sample]).result().logprobs[0], expected, atol=1e-4)
    assert AutoTokenizer.from_pretrained(folder).chat_template
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [0, 1]
    assert "arctic" not in Path(folder, "config.json").read_text()

    with pytest.raises(CheckpointError, match="not empty"):
        client.export_hf(client.config.model_name).result()
