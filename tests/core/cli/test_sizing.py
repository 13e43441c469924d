"""How `doctor` sizes a run. The models are configs without weights, and the GPUs are made up."""

import json
import re
import sys
from unittest.mock import Mock

import pytest
import torch
from transformers import Qwen3Config

from arctic_core import ArcticRLClientConfig
from arctic_core.cli import main
from arctic_core.cli.recipes import read_overrides
from arctic_core.cli.sizing import report
from arctic_core.cli.sizing.loads import plan
from arctic_core.cli.sizing.machines import Machine
from arctic_core.engine import devices, memory_estimate
from arctic_core.engine.loading import pretrained
from arctic_core.engine.memory_estimate import CUDA_BYTES, LIBRARY_BYTES, Device

GIB = 1 << 30
# Width, the MLP's width, layers and heads.
SHAPES = {"1.7B": (2048, 6144, 28, 16), "8B": (4096, 12288, 36, 32), "32B": (5120, 25600, 64, 64)}
NUM_8B = 8_190_735_360


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {size: str(tmp_path_factory.mktemp("config")) for size in SHAPES}
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    for size, folder in folders.items():
        shape = dict(zip(keys, SHAPES[size], strict=True))
        Qwen3Config(**shape, num_key_value_heads=8, max_position_embeddings=40960).save_pretrained(folder)
    return folders


@pytest.fixture
def configure(models):
    return lambda size, *words: ArcticRLClientConfig(model_name=models[size], **read_overrides(words))


@pytest.fixture(autouse=True)
def with_vllm(monkeypatch):
    monkeypatch.setattr(memory_estimate, "installed_version", lambda: "0.36.0")


def node(num_gpus, gpu_gib=80, host_gib=1000):
    gpu = Device("cuda", gpu_gib * GIB, torch.bfloat16)
    return Machine(Device("cpu", host_gib * GIB, torch.float32), (gpu,) * num_gpus)


@pytest.fixture
def advice(monkeypatch):
    def ask(config, machines):
        monkeypatch.setattr(report, "machines_at_hand", lambda _: machines)
        fits, lines = report.size_run(config, for_recipe=False)
        assert not fits
        return [line.removeprefix("It would fit ") for line in lines if "would" in line]

    return ask


@pytest.fixture
def memory(capsys):
    def run(*words):
        status = main(["doctor", *words, "--json"])
        (finding,) = (each for each in json.loads(capsys.readouterr().out) if each["check"] == "memory")
        return status, finding["status"], finding["detail"]

    return run


@pytest.fixture
def container(monkeypatch, tmp_path):
    """Of 8 GiB."""
    (tmp_path / "own").write_text("0::/\n")
    for name, text in {"max": 8 * GIB, "current": 0, "stat": "inactive_file 0"}.items():
        (tmp_path / f"memory.{name}").write_text(str(text))
    monkeypatch.setattr(devices, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "CGROUP_ROOT", tmp_path)


def test_each_job_has_its_own_bytes_for_a_parameter(configure):
    words = ["training_gpus=4", "log_prob_gpus=2", "models.critic={head: value, trained: true, gpus: 8}"]
    found = plan(configure("8B", *words, "offload_optimizer=true"), [node(8)] * 2).footprints
    assert found["training"].held == {"weights": NUM_8B, "gradients": NUM_8B, "optimizer": 0}
    assert found["training"].on_host == 2 * NUM_8B
    assert (found["log_prob"].held, found["sampling"].held) == ({"weights": NUM_8B}, {"weights": 2 * NUM_8B})
    assert found["critic"].held["weights"] == (NUM_8B - 151936 * 4096) // 2


def test_under_lora_the_reference_takes_nothing(configure):
    assert list(plan(configure("8B", "lora.rank=8", "log_prob_gpus=1"), [node(2)]).footprints) == [
        "sampling",
        "training",
    ]


@pytest.mark.parametrize("words", [[], ["training_gpus=2"]])
def test_jobs_on_one_gpu_add_up_unless_they_take_turns(words, configure):
    apart, ours, vllm = (
        plan(configure("1.7B", *words, *own), [node(4)])
        for own in ([], ["colocate=true", "sampler=arctic"], ["colocate=true"])
    )
    assert {len(load.jobs) for load in apart.gpus} == {1}
    contexts = CUDA_BYTES * (1 + len(words))
    for found, combine in ((ours, sum), (vllm, max)):
        expected = combine(each.total for each in found.footprints.values()) + contexts
        assert max(load.num_bytes for load in found.gpus) == expected
    # The trainer sleeps on the host.
    assert vllm.hosts[0].num_bytes >= sum(vllm.footprints["training"].held.values()) > ours.hosts[0].num_bytes


def test_on_cpus_a_nodes_workers_add_up(configure):
    config = configure("1.7B", "training_gpus=4")
    for num_nodes in (1, 2):
        found = plan(config, [node(0)] * num_nodes)
        trainer, sampler = (found.footprints[name].total + LIBRARY_BYTES for name in ("training", "sampling"))
        assert found.hosts[0].num_bytes == 4 // num_nodes * trainer + sampler


@pytest.mark.parametrize(
    ("size", "words", "machines", "keys"),
    [
        ("8B", [], [node(8)], {"training_gpus", "lora.rank"}),
        ("8B", ["training_gpus=2"], [node(3, 64)], {"training_gpus", "lora.rank", "offload_optimizer"}),
        ("8B", ["training_gpus=2"], [node(3, 64, host_gib=40)], {"lora.rank"}),
        ("32B", ["training_gpus=0"], [node(4, 48)], {"sampling_tp_size"}),
        ("8B", ["lora.rank=8", "sampling_gpus=0"], [node(1, 22)], {"max_tokens_per_micro_batch"}),
        ("32B", [], [node(8, 48)], {"training_gpus", "lora.rank", "sampling_tp_size"}),
    ],
)
def test_the_advice_fits(size, words, machines, keys, configure, advice):
    ways = [line.split()[1:] for line in advice(configure(size, *words), machines) if line.startswith("with")]
    assert {word.partition("=")[0] for way in ways for word in way} - {"sampling_gpus"} == keys
    for way in ways:
        assert plan(configure(size, *words, *way), machines).fits


def test_the_number_of_workers_is_the_smallest_even_beyond_the_gpus_at_hand(configure, advice):
    for machines in ([node(8)] * 4, [node(4)]):
        line = next(
            each
            for each in advice(configure("32B", "sampling_gpus=0"), machines)
            if "GPUs" in each or len(machines) > 1
        )
        count = int(re.fullmatch(r"(on \d+ such GPUs )?with training_gpus=(\d+)", line)[2])
        assert line.startswith("with" if len(machines) > 1 else f"on {count} ")
        fits = [
            plan(configure("32B", "sampling_gpus=0", f"training_gpus={each}"), [node(8)] * 4).fits
            for each in (count - 1, count)
        ]
        assert fits == [False, True]


def test_the_search_builds_no_model_again_for_settings_that_are_refused(advice, tmp_path, monkeypatch):
    Qwen3Config(num_hidden_layers=1, max_position_embeddings=100).save_pretrained(tmp_path)
    build = Mock(wraps=pretrained.meta_model)
    monkeypatch.setattr(pretrained, "meta_model", build)
    assert "Take a smaller model" in advice(ArcticRLClientConfig(model_name=tmp_path), [node(2, 1)])[0]
    assert build.call_count == 2  # with LoRA and without


@pytest.mark.usefixtures("container")
def test_doctor_keeps_to_a_containers_limit(memory, models, tiny_model):
    assert memory(f"model_name={tiny_model()}")[:2] == (0, "ok")
    status, verdict, detail = memory(f"model_name={models['8B']}")
    assert (status, verdict) == (1, "failed")
    assert "of its 8.0 GiB" in detail
    assert "(weights 30.5, gradients 30.5, optimizer 61.0," in detail
    assert "Take a smaller model" in detail


@pytest.mark.usefixtures("container")
def test_doctor_sizes_a_recipe(memory, models):
    status, verdict, detail = memory("verl/arithmetic", f"actor_rollout_ref.model.path={models['8B']}")
    assert (status, verdict) == (1, "failed")
    assert "training: " in detail


def test_doctor_says_when_it_cannot_size(memory, own_server, tiny_model, monkeypatch):
    model = f"model_name={tiny_model()}"
    assert memory(model, f"url={own_server.url}")[:2] == (0, "skipped")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert memory(model)[1:] == ("skipped", "it needs arctic-plugins[onprem]")
