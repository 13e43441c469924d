"""A Tinker `ModelInput` as a row of the client's."""

from typing import Any

from arctic_core import ArcticRLClientConfig, Image, InputError, Prompt, UnsupportedError
from arctic_plugins.adapter.images import processor_of


def read_input(model_input: Any, config: ArcticRLClientConfig) -> Prompt:
    token_ids: list[int] = []
    images = []
    for chunk in model_input.chunks:
        if chunk.type == "encoded_text":
            token_ids += chunk.tokens
        else:
            images.append(_image(chunk, config))
            token_ids += images[-1].token_ids.tolist()
    return Prompt(token_ids, images)


def _image(chunk: Any, config: ArcticRLClientConfig) -> Image:
    if chunk.type != "image":
        raise UnsupportedError(
            "The server reads no path or URL for a request. Send the bytes in an ImageChunk."
        )
    if not config.images:
        raise UnsupportedError("The input has an image. Start the server with images=true.")
    image = processor_of(config.model_name, trust_remote_code=config.trust_remote_code).image(
        bytes(chunk.data)
    )
    if chunk.expected_tokens not in (None, len(image.token_ids)):
        raise InputError(
            f"An image has expected_tokens={chunk.expected_tokens}, and the model's processor gives it "
            f"{len(image.token_ids)}."
        )
    return image
