"""The trainer's tensors in the forms that vLLM loads. None of this needs vLLM."""

import inspect
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from arctic_core import ArcticRLClientConfig, UnsupportedError
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.vllm.adapter import Adapter
from arctic_core.engine.vllm.checkpoint import Checkpoint
from arctic_core.engine.vllm.readback import Reading, join_readings

CPU = torch.device("cpu")
EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
EXPERTS |= {"first_k_dense_replace": 1, "moe_intermediate_size": 8}


@pytest.mark.parametrize(
    ("architecture", "changes"), [("gpt2", {}), ("gpt_neox", {}), ("gpt_oss", {}), ("deepseek_v3", EXPERTS)]
)
def test_the_trainers_tensors_become_those_of_the_models_files(tiny_model, architecture, changes):
    config = ArcticRLClientConfig(model_name=tiny_model(architecture, **changes))
    tensors, checkpoint = CausalLM(config, CPU, fp32_weights=True).tensors(), Checkpoint(config)
    layout = checkpoint.layout(torch.bfloat16)
    assert layout == {
        name: (each.shape, "bfloat16" if each.ndim > 1 else "float32") for name, each in tensors.items()
    }
    found = dict(checkpoint.completed((name, -tensor) for name, tensor in tensors.items()))
    stored = load_file(f"{config.model_name}/model.safetensors")
    torch.testing.assert_close(found, {name: -tensor for name, tensor in stored.items()}, rtol=0, atol=0)


def adapter_of(config):
    return Adapter(config, config.lora, Checkpoint(config), torch.float32)


def test_a_saved_adapter_starts_as_the_trainers_and_has_each_layers_scale_folded_in(tiny_model, tmp_path):
    import peft

    from tests.support import reference

    settings = peft.LoraConfig(
        r=4,
        lora_alpha=6,
        target_modules=["q_proj", "up_proj"],
        init_lora_weights=False,
        use_rslora=True,
        rank_pattern={"up_proj": 9},
    )
    peft.get_peft_model(reference.load(tiny_model()), settings).save_pretrained(tmp_path / "saved")
    lora = {"rank": 4, "alpha": 6, "adapter_path": tmp_path / "saved"}
    config = ArcticRLClientConfig(model_name=tiny_model(), lora=lora)
    adapter = adapter_of(config)
    torch.testing.assert_close(adapter.tensors, CausalLM(config, CPU, fp32_weights=True).tensors())
    adapter.write(tmp_path / "written")
    saved, written = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("saved", "written")
    )
    scaled = {
        name: each * (1 if "lora_A" in name else 2 if "up_proj" in name else 3)
        for name, each in saved.items()
    }
    torch.testing.assert_close(written, scaled)
    assert adapter.rank == 16


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_that_vllm_would_run_differently_is_refused(tiny_model, target):
    config = ArcticRLClientConfig(
        model_name=tiny_model(), lora={"rank": 2, "target_modules": ["q_proj", target]}
    )
    with pytest.raises(UnsupportedError, match=f"it trains .*{target}"):
        adapter_of(config)


def test_a_tensor_matches_only_if_the_gpus_hold_all_of_it_and_agree():
    layout = dict.fromkeys(("divided", "copied", "differing", "partial"), ((4,), "float32"))
    whole = torch.arange(4.0)
    first, second, both = (Reading.of(each) for each in (whole[:2], whole[2:], whole))
    by_rank = [
        {"divided": {0: first}, "copied": {0: both}, "differing": {0: both}, "partial": {0: first}},
        {"divided": {2: second}, "copied": {0: both}, "differing": {0: Reading.of(-whole)}, "partial": {}},
    ]
    found = [checksum for _, checksum in join_readings(by_rank, layout)[1].values()]
    assert found == [both.checksum, both.checksum, None, None]


def test_torch_has_what_the_paths_between_gpus_call():
    assert "storage_device" in inspect.signature(rebuild_cuda_tensor).parameters
    assert "tensor: torch.Tensor, root" in dist.ProcessGroupNCCL.broadcast.__doc__
    assert hasattr(dist.ProcessGroupNCCL, "abort")
    # In a process of its own, because torch 2.16 aborts where there is no driver.
    code = "import torch, torch.distributed as dist\n"
    code += "dist.ProcessGroupNCCL(dist.HashStore(), 0, 1).broadcast(torch.zeros(1), 0)"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert re.search(
        r"(?i)(RuntimeError|ValueError|what\(\)):.*(GPU|CUDA)", errors
    )  # and not for its arguments
