"""Which sampler a config gets, and what is refused before vLLM starts. None of this needs vLLM."""

import logging
from types import SimpleNamespace

import pytest
import torch

from arctic_core import ArcticRLClientConfig, BackendError, ConfigError, UnsupportedError
from arctic_core.engine.vllm import choice
from arctic_core.engine.vllm.arguments import engine_arguments
from arctic_core.engine.vllm.processes import environment

GPU = SimpleNamespace(type="cuda")


def config(**settings):
    return ArcticRLClientConfig(model_name="m", **settings)


@pytest.fixture
def pick(monkeypatch, caplog):
    """What `auto` makes and logs, on a machine with that version of vLLM."""
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(choice, "arctic_sampler", lambda *_: "ours")

    def run(device, version, start=lambda *_: "vllm", **settings):
        def installed(name):
            if version is None:
                raise choice.importlib.metadata.PackageNotFoundError(name)
            return version

        monkeypatch.setattr("arctic_core.engine.vllm.sampler.VllmSampler", start)
        monkeypatch.setattr(choice.importlib.metadata, "version", installed)
        return choice.auto_sampler(config(**settings), device), caplog.messages[-1]

    return run


def fail_to_start(*_):
    raise BackendError("no such architecture")


@pytest.mark.parametrize(
    ("device", "version", "settings", "picked", "reason"),
    [
        (GPU, "0.24.0+cu129", {}, "vllm", "picked vLLM 0.24.0"),
        (
            torch.device("cpu"),
            "0.36.0",
            {"sampler_options": {"enforce_eager": True}},
            "ours",
            "enforce_eager will have no effect: there is no GPU",
        ),
        (GPU, None, {}, "ours", "not installed"),
        (GPU, "0.23.0", {}, "ours", "too old"),
        (GPU, "0.36.0", {"requires": ["unfiltered_logprobs"]}, "ours", "before filters"),
        (GPU, "0.36.0", {"requires": ["entropy", "filtered_logprobs"]}, "vllm", "there is a GPU"),
        (GPU, "0.36.0", {"start": fail_to_start}, "ours", "no such architecture"),
    ],
)
def test_auto_picks_vllm_on_a_gpu_if_it_can_and_says_why(pick, device, version, settings, picked, reason):
    sampler, message = pick(device, version, **settings)
    assert sampler == picked
    assert reason in message


def test_auto_never_puts_a_replica_of_several_gpus_on_one(pick):
    with pytest.raises(ConfigError, match=r"sampling_tp_size=2 needs vLLM.*not installed"):
        pick(GPU, None, sampling_gpus=2, sampling_tp_size=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampling_gpus": 3, "sampling_tp_size": 2}, "Make it a multiple"),
        ({"sampler": "arctic", "sampling_gpus": 2, "sampling_tp_size": 2}, "runs on one device"),
        ({"sampler": "arctic", "sampler_options": {"enforce_eager": True}}, "has no options"),
        ({"sampler_options": {"logprobs_mode": "raw_logprobs"}}, "not the policy's"),
        ({"sampler_options": {"quantization": "fp8"}}, "not the policy's"),
        ({"sampler_options": {"kv_cache_dtype": "fp8"}}, "not the policy's"),
        ({"sampler_options": {"tensor_parallel_size": 2}}, "Set sampling_tp_size"),
        ({"sampler_options": {"gpu_memory_utilisation": 0.5}}, "Did you mean 'gpu_memory_utilization'"),
        ({"sampler_options": {"worker_cls": "os.system"}}, "only speed and memory"),
        ({"sampler_options": {"compilation_config": {"backend": "os.system"}}}, "no keys but"),
    ],
)
def test_settings_that_the_sampler_would_not_honour_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        config(**settings)


def test_options_reach_vllm_beside_what_the_config_decides():
    options = {"gpu_memory_utilization": 0.4, "block_size": 16, "logprobs_mode": None}
    given = config(sampler_options=options, sampling_gpus=8, sampling_tp_size=4, max_cache_tokens=160)
    expected = {"gpu_memory_utilization": 0.4, "num_gpu_blocks_override": 11, "tensor_parallel_size": 4}
    expected |= {"logprobs_mode": "processed_logprobs", "max_model_len": 64}
    assert engine_arguments(given, "bfloat16", 64).items() >= expected.items()


def test_a_process_sees_only_its_replicas_gpus_and_stays_on_loopback(monkeypatch):
    for name, value in {
        "CUDA_VISIBLE_DEVICES": "4,6,7",
        "VLLM_HOST_IP": "0.0.0.0",
        "VLLM_NO_USAGE_STATS": "0",
    }.items():
        monkeypatch.setenv(name, value)
    found = environment(torch.device("cuda", 1), 1, 2, 1)
    names = ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "VLLM_HOST_IP", "VLLM_NO_USAGE_STATS")
    assert [found[name] for name in names] == ["6,7", "1", "127.0.0.1", "1"]


def test_rows_that_vllm_would_encode_differently_are_refused(tiny_model):
    from arctic_core.engine.vllm.sampler import VllmSampler

    with pytest.raises(UnsupportedError, match="Lower it to 16"):
        VllmSampler(ArcticRLClientConfig(model_name=tiny_model("phi3")), torch.device("cpu"))
