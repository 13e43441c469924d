"""What we use of vLLM, held against the source of each version that we support. `make vllm` fetches them."""

import ast
import dataclasses
import importlib.util
import inspect
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from arctic_core import ArcticRLClientConfig, SamplingParams
from arctic_core.api import vllm_options
from arctic_core.api.sampling_params import SequenceRequest
from arctic_core.engine.vllm import adapter, arguments, choice, engine, processes, sampler

pytestmark = pytest.mark.vllm

# verl 0.9.1 pins the first, and SkyRL 0.5 the second.
VERSIONS = ["0.24.0", "0.33.0", "installed"]
LLM_ENGINE = "v1/engine/llm_engine.py"


@cache
def parsed(file):
    return ast.parse(file.read_bytes())


@dataclasses.dataclass
class Source:
    folder: Path

    def find(self, file, *names):
        node = parsed(self.folder / file)
        for name in names:
            node = [each for each in node.body if getattr(each, "name", None) == name][-1]
        return node

    def text(self, file, *names):
        return ast.unparse(self.find(file, *names))

    def fields(self, file, name):
        return {each.target.id for each in self.find(file, name).body if isinstance(each, ast.AnnAssign)}

    def signature(self, file, *names):
        """Without `self` or `cls`."""
        given, kinds = self.find(file, *names).args, inspect.Parameter
        num_required = len(given.args) - len(given.defaults)
        parameters = [
            kinds(each.arg, kinds.POSITIONAL_OR_KEYWORD, default=kinds.empty if at < num_required else None)
            for at, each in enumerate(given.args)
        ]
        parameters += [kinds(given.kwarg.arg, kinds.VAR_KEYWORD)] if given.kwarg else []
        return inspect.Signature(parameters[1:])


@pytest.fixture(params=VERSIONS)
def source(request):
    if request.param == "installed":
        return Source(Path(importlib.util.find_spec("vllm").origin).parent)
    folder = Path(sys.prefix, "sources", request.param, "vllm")
    assert folder.exists(), "Run `make vllm` first."
    return Source(folder)


def our_calls(*owners):
    return [
        node
        for node in ast.walk(parsed(Path(engine.__file__)))
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and ast.unparse(node.func.value) in owners
    ]


def test_the_oldest_version_that_we_accept_is_among_these():
    assert str(choice.OLDEST_VERSION) == VERSIONS[0]


def test_every_call_that_we_make_of_the_engine_fits(source):
    calls = our_calls("self._engine", "LLMEngine")
    assert len({call.func.attr for call in calls}) == 11
    for call in calls:
        signature = source.signature(LLM_ENGINE, "LLMEngine", call.func.attr)
        signature.bind(*call.args, **{each.arg: None for each in call.keywords})
    assert "tags" in source.signature(LLM_ENGINE, "LLMEngine", "wake_up").parameters
    assert source.find("inputs/engine.py", "tokens_input").args.args[0].arg == "prompt_token_ids"
    for name in ("EngineArgs", "LLMEngine", "SamplingParams"):
        assert f"'{name}':" in source.text("__init__.py")


def test_every_argument_that_we_set_exists(source):
    config = ArcticRLClientConfig(model_name="m", max_cache_tokens=64)
    known = source.fields("engine/arg_utils.py", "EngineArgs")
    ours = {
        *arguments.engine_arguments(config, "bfloat16", 64),
        *vllm_options.CONFIG_KEYS,
        "enable_sleep_mode",
    }
    assert ours <= known
    assert vllm_options.VLLM_TUNING - known <= {
        "disable_cascade_attn"
    }  # which is then dropped, with a warning
    assert source.fields("config/compilation.py", "CompilationConfig") >= vllm_options.COMPILATION_KEYS
    assert "'processed_logprobs'" in source.text("config/model.py")


def test_processed_images_go_in_as_we_give_them(source):
    assert arguments.WITH_IMAGES.keys() <= source.fields("engine/arg_utils.py", "EngineArgs")
    names = [each.arg for each in source.find("inputs/engine.py", "mm_input").args.args]
    assert names == ["prompt_token_ids", "mm_kwargs", "mm_hashes", "mm_placeholders"]
    assert source.fields("multimodal/inputs.py", "PlaceholderRange") == {"offset", "length", "is_embed"}
    source.find("multimodal/inputs.py", "MultiModalKwargsItems", "from_hf_inputs")
    source.signature("engine/arg_utils.py", "EngineArgs", "create_model_config").bind()
    source.find("config/model.py", "ModelConfig", "is_mm_prefix_lm")
    source.signature("multimodal/registry.py", "MultiModalRegistry", "create_processor").bind(None)
    processor = ("multimodal/processing/processor.py", "BaseMultiModalProcessor")
    source.signature(*processor, "_get_mm_fields_config").bind(None, None)
    settings = source.fields("config/multimodal.py", "MultiModalConfig")
    assert {name for name in settings if "normalize" in name} <= {"mm_device_do_normalize"}


def test_requests_and_replies_have_our_fields(source):
    row = SequenceRequest(np.array([1]), SamplingParams(), 1, 0)
    ours = {*sampler.vllm_params(row, frozenset()), "detokenize", "output_kind"}
    assert ours <= source.fields("sampling_params.py", "SamplingParams")
    assert "DELTA" in source.text("sampling_params.py", "RequestOutputKind")
    assert f"_MAX_TEMP = {sampler.LOWEST_TEMPERATURE}" in source.text("sampling_params.py")
    assert {"token_ids", "logprobs"} <= source.fields("outputs.py", "CompletionOutput")
    reply = source.signature("outputs.py", "RequestOutput", "__init__").parameters
    assert {"request_id", "outputs", "finished"} <= reply.keys()
    assert "logprob" in source.fields("logprobs.py", "Logprob")


def test_its_switches_for_telemetry_and_addresses_exist(source, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    switches = [name for name in processes.environment(torch.device("cpu"), 0, 2, 1) if "VLLM" in name]
    assert len(switches) == 5
    for name in switches:
        assert f"'{name}': " in source.text("envs.py")
    assert "VLLM_NO_USAGE_STATS" in source.text("usage/usage_lib.py", "is_usage_stats_enabled")
    assert "VLLM_HOST_IP" in source.text("utils/network_utils.py", "get_ip")
    joining = source.text("distributed/parallel_state.py", "init_distributed_environment")
    assert "if not torch.distributed.is_initialized():" in joining
    launcher = source.text("v1/executor/uniproc_executor.py", "ExecutorWithExternalLauncher")
    assert all(f"os.environ['{name}']" in launcher for name in ("RANK", "LOCAL_RANK"))


def test_a_gpu_worker_reloads_sleeps_and_wakes_as_we_ask(source):
    runner = ("v1/worker/gpu_model_runner.py", "v1/worker/gpu/model_runner.py")
    runner = next(file for file in runner if (source.folder / file).exists())
    source.signature("v1/worker/gpu_worker.py", "Worker", "reload_weights").bind(weights_iterator=None)
    source.signature(runner, "GPUModelRunner", "reload_weights").bind(weights_iterator=None)
    assert all(f"tag='{part}'" in source.text("v1/worker/gpu_worker.py") for part in engine.MEMORY)
    assert "'scheduling' in tags" in source.text("v1/engine/core.py", "EngineCore", "wake_up")
    pausing = source.text("v1/engine/core.py", "EngineCore", "pause_scheduler")
    assert "PauseState.PAUSED_ALL if mode == 'keep'" in pausing
    assert "_preempt_request" in source.text("v1/core/sched/scheduler.py", "Scheduler", "reset_prefix_cache")


def test_an_adapter_is_loaded_in_place_and_can_be_read_back(source):
    fields = [
        each.target.id
        for each in source.find("lora/request.py", "LoRARequest").body
        if hasattr(each, "target")
    ]
    assert fields[:3] == ["lora_name", "lora_int_id", "lora_path"]
    assert "load_inplace" in source.text("lora/worker_manager.py", "LRUCacheWorkerLoRAManager", "add_adapter")
    assert f"Literal[1, {', '.join(map(str, adapter.VLLM_RANKS))}]" in source.text("config/lora.py")
    assert {"r", "lora_alpha", "target_modules"} <= source.fields("lora/peft_helper.py", "PEFTHelper")
    creation = source.text("lora/layers/base_linear.py", "BaseLinearLayerWithLoRA", "create_lora_weights")
    assert all(f"self.lora_{side}_stacked = tuple(" in creation for side in "ab")
