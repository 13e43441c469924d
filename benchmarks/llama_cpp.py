"""llama.cpp as a peer: its own `llama-batched-bench`, on random fp32 weights of a model's shape."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import HERE

PROGRAM = "llama-batched-bench"
TOOLS = HERE.parent / ".tools"
PREFIX = TOOLS / "llama.cpp"


def find_program() -> str:
    """From PATH, or else from conda-forge, installed inside the repository."""
    if found := shutil.which(PROGRAM) or shutil.which(PROGRAM, path=PREFIX / "bin"):
        return found
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        raise SystemExit(f"Put llama.cpp's {PROGRAM} on PATH, or install micromamba, which can fetch it.")
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.check_call(
        [installer, "create", "--yes", "--quiet", "--prefix", PREFIX, *channel, "llama.cpp"]
    )
    return str(PREFIX / "bin" / PROGRAM)


def _provide_gguf() -> None:
    """Beside the program, because nothing else in the project needs the package."""
    sys.path.append(str(folder := TOOLS / "gguf"))
    if importlib.util.find_spec("gguf") is None:
        uv = shutil.which("uv") or TOOLS / "bin" / "uv"
        subprocess.check_call(
            [uv, "pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, "gguf"]
        )
        importlib.invalidate_caches()


def write_model(model: str, path: Path) -> None:
    """`model` must be a Llama. Time does not depend on the weights, and the program needs no tokenizer."""
    _provide_gguf()
    import gguf
    from transformers import AutoConfig

    config, random = AutoConfig.from_pretrained(model), np.random.default_rng(0)
    width, inner = config.hidden_size, config.intermediate_size
    kv_width = config.num_key_value_heads * config.head_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    layer = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    shapes = {"token_embd": (config.vocab_size, width), "output_norm": (width,)}
    if not config.tie_word_embeddings:
        shapes["output"] = shapes["token_embd"]
    for index in range(config.num_hidden_layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        weight = (
            np.ones(shape, np.float32) if len(shape) == 1 else random.standard_normal(shape, np.float32) / 50
        )
        writer.add_tensor(f"{name}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(program: str, model_file: Path, shape: tuple[int, int, int], num_threads: int) -> float:
    """For one shared prompt, by the program's own clock, which leaves out loading and a warm-up."""
    prompt, replies, new_tokens = shape
    # Our first token comes from the prefill, so a reply takes one decode step less than it has tokens.
    sizes = {"-npp": prompt, "-npl": replies, "-ntg": new_tokens - 1, "-c": prompt + replies * new_tokens}
    settings = sizes | {"-m": model_file, "-t": num_threads, "-tb": num_threads, "--output-format": "jsonl"}
    command = [program, "-pps", "-kvu", *(str(part) for pair in settings.items() for part in pair)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not rows:
        raise SystemExit(f"{PROGRAM} gave no result:\n{done.stderr[-4000:]}")
    return float(rows[0]["t"])
