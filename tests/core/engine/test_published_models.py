"""Families by stored forms: each trains in fp32 and exports as its source with new weights, or is refused."""

import json
import re
import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from arctic_core import ArcticRLClientConfig, CheckpointError, ConfigError, ModelError, Sample
from arctic_core.api.model_files import model_position_limit
from arctic_core.engine.checkpoint import export
from arctic_core.transports.http.job.job_spec import ModelFacts
from tests.support import published_models as published
from tests.support import reference
from tests.support.published_models import client_scores, edit_config, publish, scores, stored_tensors, train

MATRIX = [
    *((family, "bf16 sharded") for family in published.FAMILIES),
    ("llama", "fp32"),
    ("llama", "fp16 bin"),
    ("llama", "bf16 bin sharded"),
    ("qwen3", "bf16 both-tied"),
    ("qwen3", "fp8"),
    ("qwen3_moe", "bf16 fused"),
    ("qwen3_moe", "fp8 sharded"),
    ("deepseek_v3", "fp8 sharded"),
    ("gpt_oss", "mxfp4 sharded"),
    ("qwen3_5", "fp16 both-tied"),
    ("qwen3_5_moe", "bf16 fused"),
    ("qwen3_5_moe", "fp8"),
    ("gemma3", "fp32 fused"),
]
# What text does not train: other towers, prediction heads, old attention masks, and buffers.
UNTRAINED = re.compile(
    r"visual|vision|projector|connector|^mtp|layers\.2\.|\.attn\.bias|e_score_correction_bias|layer_scalar"
)
DEFAULT_RATE = {"lr": 1e-6, "max_grad_norm": None}


def assert_is_the_source_again(folder, source, values):
    """Returns its tensors."""
    tensors = stored_tensors(folder)
    assert {name: tensor.shape for name, tensor in tensors.items()} == {
        name: tensor.shape for name, tensor in values.items()
    }
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32}
    for name in filter(UNTRAINED.search, values):
        assert torch.equal(tensors[name], values[name].float()), name

    text = (folder / "config.json").read_text()
    assert "quantization_config" not in text
    assert set(re.findall(r'dtype": "?(\w+)', text)) == {"float32"}
    for key in ("architectures", "model_type"):
        assert json.loads(text)[key] == json.loads((source / "config.json").read_text())[key]
    for name in (*published.OTHER_FILES, "chat_template.jinja", "tokenizer.json", "generation_config.json"):
        assert (folder / name).read_bytes() == (source / name).read_bytes()
    assert not [name for name in published.STALE_FILES if (folder / name).exists()]
    assert not [*folder.glob("*.bin*"), *folder.glob("*-of-00003*"), *folder.glob("adapter*")]
    return tensors


@pytest.mark.parametrize(("family", "form"), MATRIX)
def test_every_weight_moves_at_the_default_rate_and_the_export_is_exact(family, form, make_client, tmp_path):
    source, folder = tmp_path / "source", tmp_path / "export"
    values = publish(source, family, form)
    client = make_client(str(source), sampling_gpus=0, optimizer=DEFAULT_RATE)
    expected = scores(published.load_values(family, source, values))
    np.testing.assert_allclose(client_scores(client), expected, atol=1e-4)

    train(client)
    client.export_hf(tmp_path / "early").result()
    for name, tensor in assert_is_the_source_again(tmp_path / "early", source, values).items():
        if tensor.ndim > 1 and not UNTRAINED.search(name):
            assert (tensor != values[name])[values[name] != 0].any(), name
            if "self_attn.o_proj" in name:
                assert (tensor != values[name]).float().mean() > 0.9, name

    client.fwd_bwd(published.SAMPLES, "cross_entropy")
    client.step(1e-2)
    client.export_hf(folder).result()
    assert np.abs(client_scores(client) - expected).max() > 0.1
    np.testing.assert_allclose(scores(published.load(family, folder)), client_scores(client), atol=1e-4)


@pytest.mark.parametrize(("family", "form"), MATRIX)
@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
def test_a_new_adapter_loads_on_the_sources_class_and_merges_exactly(family, form, make_client, tmp_path):
    source = tmp_path / "source"
    values = publish(source, family, form)
    client = make_client(str(source), sampling_gpus=0, lora={"rank": 2})
    train(client)
    base = published.load_values(family, source, values)
    assert np.abs(client_scores(client) - scores(base)).max() > 0.1

    client.export_hf(tmp_path / "adapter", adapter_only=True).result()
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").get_base_model()
    np.testing.assert_allclose(scores(adapted), client_scores(client), atol=1e-4)

    client.export_hf(tmp_path / "merged").result()
    assert_is_the_source_again(tmp_path / "merged", source, values)
    merged = published.load(family, tmp_path / "merged")
    np.testing.assert_allclose(scores(merged), client_scores(client), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "form"), [("qwen3_5", "fp32"), ("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8")]
)
def test_a_bfloat16_run_trains_fp32_weights_and_samples_with_bfloat16_ones(
    family, form, make_client, tmp_path
):
    publish(tmp_path / "source", family, form)
    edit_config(tmp_path / "source", eos_token_id=None)
    (tmp_path / "source" / "generation_config.json").write_text('{"eos_token_id": 7}')
    client = make_client(str(tmp_path / "source"), dtype="bfloat16")
    train(client, 1)
    client.sync_weights()
    assert client.weight_norm().result().in_sync
    assert {tensor.dtype for tensor in reference.saved_state(client).values()} == {torch.float32}
    replies = client.generate([[5, 6]], {"n": 64, "max_tokens": 8, "temperature": 5.0, "seed": 0}).result()
    assert {reply.finish_reason for reply in replies if 7 in reply.token_ids} == {"stop"}
    assert not [reply for reply in replies if 7 in reply.token_ids[:-1]]


def test_a_large_export_is_written_in_shards(make_client, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 20_000)
    values = publish(tmp_path / "source", "qwen3_5_moe")
    client = make_client(str(tmp_path / "source"), sampling_gpus=0)
    client.export_hf(tmp_path / "export").result()
    assert len(list((tmp_path / "export").glob("model-*.safetensors"))) > 3
    assert_is_the_source_again(tmp_path / "export", tmp_path / "source", values)
    found = scores(published.load("qwen3_5_moe", tmp_path / "export"))
    np.testing.assert_allclose(found, client_scores(client), atol=1e-4)


def test_an_export_keeps_small_tensor_files_and_leaves_out_large_ones_and_earlier_runs(make_client, tmp_path):
    source = tmp_path / "source"
    values = publish(source, "llama")
    save_file({"head": torch.ones(4)}, source / "value_head.safetensors")
    torch.save(values, source / "backup.pt")
    (source / ".env").write_text("TOKEN=secret")
    client = make_client(str(source), sampling_gpus=0, checkpoint_path=source / "checkpoints")
    client.save_checkpoint()
    for name in ("first", "second"):
        client.export_hf(source / name).result()
    found = {file.name for file in (source / "second").iterdir()}
    assert "value_head.safetensors" in found
    assert not found & {"backup.pt", ".env", "checkpoints", "first", "original"}


def test_an_export_from_the_hub_gets_the_files_that_loading_did_not_download(
    make_client, tmp_path, monkeypatch
):
    """The cache is real and holds what a load downloads. Only the far side of the hub is made up."""
    source, revision = tmp_path / "source", "a" * 40
    values = publish(source, "gemma3", "bf16 sharded")
    snapshot = tmp_path / "cache" / "models--lab--tiny" / "snapshots" / revision
    shutil.copytree(source, snapshot, ignore=lambda _, names: [n for n in names if n in ("LICENSE", "onnx")])
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(revision)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    client = make_client("lab/tiny", sampling_gpus=0)

    client.export_hf(tmp_path / "offline").result()
    assert (tmp_path / "offline" / "preprocessor_config.json").exists()

    files = [file for file in source.rglob("*") if file.is_file()]
    siblings = [SimpleNamespace(rfilename=str(f.relative_to(source)), size=f.stat().st_size) for f in files]
    downloads = []

    def download(repository, name, revision):
        downloads.append((repository, name, revision))
        shutil.copy(source / name, snapshot / name)

    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: SimpleNamespace(siblings=siblings))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    client.export_hf(tmp_path / "export").result()
    assert downloads == [("lab/tiny", "LICENSE", revision)]
    assert_is_the_source_again(tmp_path / "export", source, values)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize(("form", "lora"), [("bf16", None), ("fp8", {"rank": 2})])
def test_a_model_with_code_of_its_own_exports_with_it(form, lora, make_client, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    source = tmp_path / f"source_{form}"
    publish(source, "llama", form)
    (source / "modeling_own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    edit_config(source, model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    client = make_client(str(source), trust_remote_code=True, lora=lora, sampling_gpus=0)
    train(client)
    client.export_hf(tmp_path / f"export_{form}").result()
    model = AutoModelForCausalLM.from_pretrained(tmp_path / f"export_{form}", trust_remote_code=True)
    assert type(model).__name__ == "OwnForCausalLM"
    np.testing.assert_allclose(scores(model), client_scores(client), atol=1e-4)


def test_an_export_says_when_its_source_is_gone(make_client, tmp_path):
    publish(tmp_path / "source", "llama")
    client = make_client(str(tmp_path / "source"), sampling_gpus=0)
    (tmp_path / "source").rename(tmp_path / "moved")
    with pytest.raises(CheckpointError, match="which is gone"):
        client.export_hf(tmp_path / "export").result()


@pytest.mark.parametrize(
    "method", ["gptq", "awq", "bitsandbytes", "compressed-tensors", "mxfp4", "torchao", None]
)
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_other_quantizations_are_refused(family, method, make_client, tmp_path):
    publish(tmp_path, family)
    edit_config(tmp_path, quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(ModelError, match=f"quant_method is {method!r}.*Use the unquantized model"):
        make_client(str(tmp_path))


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_quantized_weights_without_scales_that_we_can_read_are_refused(
    dtype, declared, make_client, tmp_path
):
    values = publish(tmp_path, "llama")
    name = "model.layers.1.mlp.up_proj.weight"
    save_file(values | {name: (values[name] * 100).to(dtype)}, tmp_path / "model.safetensors")
    edit_config(tmp_path, **{"quantization_config": {"quant_method": "fp8"}} if declared else {})
    with pytest.raises(ModelError, match=f"{name} is stored as {dtype}"):
        make_client(str(tmp_path))


@pytest.mark.parametrize(("suffix", "shape"), [("_scale", ()), ("_scale_inv", (1,)), ("_scale", (32, 1))])
def test_fp8_with_one_scale_for_a_tensor_or_a_row(suffix, shape, make_client, tmp_path):
    source = tmp_path / "source"
    values = publish(source, "llama")
    name = "model.layers.1.mlp.up_proj.weight"
    scales = 0.01 + torch.rand(shape) / 100
    weight = (values[name] / scales).to(torch.float8_e4m3fn)
    quantized = {name: weight, name + suffix: scales, name.replace("weight", "input_scale"): torch.ones(())}
    save_file(values | quantized, source / "model.safetensors")
    edit_config(source, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    expected = scores(published.load_values("llama", source, values | {name: weight.float() * scales}))
    np.testing.assert_allclose(client_scores(make_client(str(source), sampling_gpus=0)), expected, atol=1e-4)


def test_an_adapter_export_has_the_tokenizer_and_is_no_model_name(make_client, tiny_model, tmp_path):
    make_client(lora={"rank": 2}).export_hf(tmp_path / "adapter", adapter_only=True).result()
    templates = [
        AutoTokenizer.from_pretrained(each).chat_template for each in (tmp_path / "adapter", tiny_model())
    ]
    assert templates[0] == templates[1]
    with pytest.raises(ModelError, match=r"holds a peft adapter\. Give it as lora\.adapter_path"):
        make_client(str(tmp_path / "adapter"))
    publish(tmp_path / "adapter", "llama")
    with pytest.raises(ModelError, match="holds a peft adapter"):
        make_client(str(tmp_path / "adapter"))


YARN = {"factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("stated", "rope"),
    [
        (16, {"rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 1e4}}),
        (20, {"rope_scaling": YARN | {"type": "yarn"}, "rope_parameters": None}),  # as Qwen's model cards say
        (64, {"rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 1e4}}),  # as gpt-oss and DeepSeek
    ],
)
def test_yarn_stretches_the_length_limit_wherever_it_is_read(stated, rope, make_client, tmp_path):
    publish(tmp_path, "qwen3")
    edit_config(tmp_path, max_position_embeddings=stated, **rope)
    client = make_client(str(tmp_path), max_seq_len=64)
    row = reference.tokens(np.random.default_rng(0), 64)
    with torch.no_grad():
        expected = reference.logprobs(published.load("qwen3", tmp_path), row)
    np.testing.assert_allclose(client.fwd_no_grad([Sample(row)]).result().logprobs[0], expected, atol=1e-4)
    assert ModelFacts.read(ArcticRLClientConfig(model_name=tmp_path)).limits.max_seq_len == 64
    assert model_position_limit(str(tmp_path)) == 64
    with pytest.raises(ConfigError, match="over the 64 positions"):
        make_client(str(tmp_path), max_seq_len=65)
