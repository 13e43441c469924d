"""Tiny random vision-language models with their real processors, and the naive reference for them.

Their tokenizer has a token for each byte, so it takes any text.
"""

import copy
import io

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from arctic_core import Sample
from tests.support.published_models import QWEN35, QWEN_VISION, ROUTED, SIGLIP, TEXT, TOWER

END, PAD = "<|im_end|>", "<|endoftext|>"
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
GEMMA_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
SPECIAL = [
    *(END, PAD, "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *GEMMA_TOKENS.values()),
    *("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
TOKENS = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
IDS = {token: index for index, token in enumerate(TOKENS)}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

SIZES = {"vocab_size": len(TOKENS), "eos_token_id": IDS[END], "pad_token_id": IDS[PAD]}
SIZES |= {"max_position_embeddings": 8192}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
QWEN_IDS = {
    "image_token_id": IDS["<|image_pad|>"],
    "video_token_id": IDS["<|video_pad|>"],
    "vision_start_token_id": IDS["<|vision_start|>"],
    "vision_end_token_id": IDS["<|vision_end|>"],
}
LIVELY = {"initializer_range": 0.2}
QWEN_TOWER = QWEN_VISION | LIVELY | {"depth": 2, "patch_size": 14}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}

CONFIGS = {
    "qwen2_5_vl": QWEN_IDS
    | {
        "text_config": TEXT | SIZES | MROPE,
        "vision_config": QWEN_TOWER | {"window_size": 56, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": QWEN_IDS
    | {
        "text_config": TEXT | SIZES | MROPE,
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": QWEN_IDS | {"text_config": QWEN35 | SIZES, "vision_config": QWEN_TOWER},
    "qwen3_5_moe": QWEN_IDS
    | {
        "text_config": QWEN35 | SIZES | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 16},
        "vision_config": QWEN_TOWER,
    },
    "gemma3": {
        "text_config": TEXT | SIZES | WINDOWS,
        "vision_config": SIGLIP | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": IDS["<image_soft_token>"],
    },
    "idefics3": {  # which is the class of SmolVLM
        "text_config": TEXT | SIZES | {"model_type": "llama"},
        "vision_config": SIGLIP | LIVELY,
        "image_token_id": IDS["<image>"],
        "pad_token_id": IDS[PAD],
    },
    "mistral3": {
        "text_config": TEXT | SIZES | {"model_type": "mistral"},
        "vision_config": TOWER
        | LIVELY
        | {"model_type": "pixtral", "patch_size": 14, "image_size": 112, "head_dim": 8},
        "image_token_index": IDS["[IMG]"],
    },
}
FAMILIES = [family for family in CONFIGS if family != "qwen3_5_moe"]  # which is here for Cortex


def _tokenizer(**named_tokens):
    bytewise = Tokenizer(models.BPE(IDS, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token=END, pad_token=PAD, **named_tokens
    )


def _processor(family):
    tokenizer = _tokenizer(**GEMMA_TOKENS if family == "gemma3" else {})
    markers = {"gemma3": "<start_of_image>", "idefics3": "<image>", "mistral3": "[IMG]"}
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", markers.get(family, QWEN_IMAGE))
    common = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 8, "width": 8})
        return transformers.Gemma3Processor(images, image_seq_length=4, **common)
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 16}, max_image_size={"longest_edge": 8}
        )
        return transformers.Idefics3Processor(images, image_seq_len=4, **common)
    if family == "mistral3":
        images = transformers.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
        return transformers.PixtralProcessor(images, patch_size=14, spatial_merge_size=2, **common)
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 168 * 168})
    if family == "qwen2_5_vl":
        return transformers.Qwen2_5_VLProcessor(
            images, video_processor=transformers.Qwen2VLVideoProcessor(), **common
        )
    return transformers.Qwen3VLProcessor(
        images, video_processor=transformers.Qwen3VLVideoProcessor(), **common
    )


def save_tiny_vlm(folder, family, *, processor=True, changes=None):
    """Without its processor it needs no torchvision, and serves for text alone."""
    torch.manual_seed(0)
    settings = copy.deepcopy(CONFIGS[family])
    for part, own in (changes or {}).items():
        settings[part] |= own
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1 or not weight.any():  # these start out constant, which would hide faults
                weight.add_(torch.randn_like(weight) * 0.1)
    model.save_pretrained(folder)
    (_processor(family) if processor else _tokenizer()).save_pretrained(folder)
    return str(folder)


def picture(seed, width=56, height=56):
    from PIL import Image

    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def turn(*parts, role="user"):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": role, "content": content}


def chats():
    """The first two differ in their pixels alone. The third has images of three sizes, in two turns."""
    wide, tall = picture(2, 140, 56), picture(3, 84, 112)
    return [
        [turn(picture(0), "What?")],
        [turn(picture(1), "What?")],
        [turn("See", wide, "and", tall), turn("Yes.", role="assistant"), turn(picture(0), "Now?")],
        [turn("No picture.")],
    ]


class Reference:
    """One row at a time through transformers' own processor and model, with eager attention."""

    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        ).eval()

    def inputs(self, chat):
        return self.processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )

    def logprobs(self, chat, reply):
        inputs, tail = dict(self.inputs(chat)), torch.tensor([reply])
        tails = {"input_ids": tail, "attention_mask": torch.ones_like(tail)}
        tails |= {name: torch.zeros_like(tail) for name in inputs if name.endswith("token_type_ids")}
        inputs |= {name: torch.cat([inputs[name], own], 1) for name, own in tails.items()}
        logits = self.model(**inputs, use_cache=False).logits[0, -len(reply) - 1 : -1]
        return logits.log_softmax(-1).gather(1, tail.T)[:, 0]

    def cross_entropy(self, rows):
        return -torch.cat([self.logprobs(chat, reply) for chat, reply in rows]).mean()


def grouped_rows(reply_lengths=(1, 4, 9)):
    """Pairs of a chat and a reply, with the groups interleaved."""
    rng, own = np.random.default_rng(0), chats()
    return [
        (chat, rng.integers(len(SPECIAL), len(TOKENS), n).tolist()) for n in reply_lengths for chat in own
    ]


def samples_of(processor, rows):
    prompts = [processor.chat(chat) for chat, _ in rows]
    return [
        Sample([*prompt.token_ids, *reply], [0] * len(prompt) + [1] * len(reply), images=prompt.images)
        for prompt, (_, reply) in zip(prompts, rows, strict=True)
    ]
