"""A GRPO step with 8 replies to each image, on SmolVLM-256M-Instruct, beside plain transformers.

Each step has new pictures, and both sides run the processor. `--frozen` leaves the vision tower untrained.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import PIL.Image
from harness import Clock, Contender, Targets, race, report

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGES, REPLIES, REPLY, ROUNDS = 1, 8, 16, 3
OPTIONS = {"do_image_splitting": False}
QUESTION = {"type": "text", "text": "Describe the colours in this picture."}
ADVANTAGES = np.linspace(-1, 1, REPLIES)
LEARNING_RATE, CLIP = 1e-6, 0.2
# Plain transformers keeps about a gigabyte of the tower's activations for each row.
ROWS_AT_ONCE = 2


def steps(clock: Clock) -> Iterator[list[list[dict]]]:
    rng = np.random.default_rng(0)
    while clock.turn():
        pictures = [PIL.Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)) for _ in range(IMAGES)]
        parts = [{"type": "image", "image": each.resize((512, 512))} for each in pictures]
        yield [[{"role": "user", "content": [part, QUESTION]}] for part in parts]


def ours(frozen: bool) -> None:
    from arctic_core import Processor, Sample, create_arctic_rl_client

    settings = {"model_name": MODEL, "dtype": "float32", "images": True, "freeze_vision_tower": frozen}
    processor = Processor(MODEL, OPTIONS)
    params = {"n": REPLIES, "max_tokens": REPLY, "ignore_eos": True}
    with create_arctic_rl_client(settings | {"optimizer": {"lr": LEARNING_RATE}}) as client:
        for chats in steps(clock := Clock()):
            prompts = list(map(processor.chat, chats))
            replies = client.generate(prompts, params).result()
            clock.lap("sample")
            samples = []
            for index, reply in enumerate(replies):
                prompt, advantage = prompts[index // REPLIES], ADVANTAGES[index % REPLIES]
                head, length = [0] * len(prompt), len(prompt) + REPLY
                row = [*prompt.token_ids, *reply.token_ids], head + [1] * REPLY
                samples.append(
                    Sample(*row, [advantage] * length, head + reply.logprobs, images=prompt.images)
                )
            client.fwd_bwd(samples, "ppo")
            client.step()
            client.sync_weights().result()
            clock.lap("train")


def plain(frozen: bool) -> None:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).eval()
    for tower in (model.model.vision_model, model.model.connector):
        tower.requires_grad_(not frozen)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)
    drawing = {"do_sample": True, "top_k": 0, "num_return_sequences": REPLIES}
    drawing |= {"min_new_tokens": REPLY, "max_new_tokens": REPLY}
    drawing |= {"suppress_tokens": [model.config.image_token_id]}  # for which it would look for an image
    for chats in steps(clock := Clock()):
        groups = []
        for chat in chats:
            text = processor.apply_chat_template(chat, add_generation_prompt=True)
            inputs = processor(
                text=[text], images=[[chat[0]["content"][0]["image"]]], return_tensors="pt", **OPTIONS
            )
            output = model.generate(**inputs, **drawing, output_logits=True, return_dict_in_generate=True)
            labels = output.sequences[:, -REPLY:, None]
            old = torch.stack(output.logits, 1).log_softmax(-1).gather(2, labels)
            groups.append((inputs, output.sequences, labels, old))
        clock.lap("sample")
        for inputs, rows, labels, old in groups:
            for own in torch.arange(REPLIES).split(ROWS_AT_ONCE):
                pixels = {name: torch.cat([inputs[name]] * len(own)) for name in inputs if "pixel" in name}
                logits = model(rows[own], **pixels, use_cache=False, logits_to_keep=REPLY + 1).logits[:, :-1]
                ratio = (logits.log_softmax(-1).gather(2, labels[own]) - old[own]).exp()
                advantages = torch.tensor(ADVANTAGES)[own, None, None]
                terms = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
                (-terms.sum() / (IMAGES * REPLIES * REPLY)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.lap("train")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frozen", action="store_true")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    given = parser.parse_args()
    contenders = {
        "ours": Contender("images:ours", given.frozen),
        "transformers": Contender("images:plain", given.frozen),
    }
    results, targets = race(contenders, given.rounds), Targets()
    report(f"{IMAGES} x {REPLIES} replies of {REPLY} tokens, each group about a new image", results)
    targets.ahead_of(results, "transformers", 4)
    targets.exit()


if __name__ == "__main__":
    main()
