"""The text of a reply, and the stop strings in it. Token ids are never rebuilt from text."""

from functools import lru_cache
from typing import Any

from arctic_core.api.sampling_params import SamplingParams

# A token's text can depend on its neighbours, so a few more are decoded than a stop string can span.
CONTEXT_TOKENS = 4


def decode(tokenizer: Any, token_ids: list[int], params: SamplingParams) -> str:
    text: str = tokenizer.decode(
        token_ids, skip_special_tokens=params.skip_special_tokens, clean_up_tokenization_spaces=False
    )
    return text


@lru_cache(maxsize=256)
def _without_special_tokens(tokenizer: Any, stop: str) -> str | None:
    """What is left of a stop string that holds a special token. None for any other."""
    token_ids = tokenizer.encode(stop, add_special_tokens=False)
    rest, whole = (tokenizer.decode(token_ids, skip_special_tokens=skip) for skip in (True, False))
    return rest if rest != whole else None


def text_up_to_stop(tokenizer: Any, token_ids: list[int], params: SamplingParams) -> str | None:
    """The reply's text, if its latest token completed a stop string."""
    window = CONTEXT_TOKENS + max(len(stop.encode()) for stop in params.stop)
    for stop in params.stop if params.skip_special_tokens else ():
        if (rest := _without_special_tokens(tokenizer, stop)) is not None:
            earlier, now = (tokenizer.decode(ids) for ids in (token_ids[-window:-1], token_ids[-window:]))
            if now.count(stop) > earlier.count(stop):
                text = decode(tokenizer, token_ids, params)
                return text if params.include_stop_str_in_output else text.removesuffix(rest)
    tail = decode(tokenizer, token_ids[-window:], params)
    if not any(stop in tail for stop in params.stop):
        return None
    before, text = (decode(tokenizer, ids, params) for ids in (token_ids[:-1], token_ids))
    matches = []
    for stop in params.stop:
        # Matches that `min_tokens` let pass do not count.
        start = text.find(stop, before.rfind(stop) + 1)
        if start >= 0:
            matches.append((start, start + len(stop)))
    if not matches:
        return None
    start, end = min(matches)
    return text[: end if params.include_stop_str_in_output else start]
