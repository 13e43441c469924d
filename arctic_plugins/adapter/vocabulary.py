"""Whether a teacher can read its student's token ids. A wrong one would give log-probs, and no error."""

from typing import Any, NamedTuple

from arctic_core import ConfigError
from arctic_plugins.adapter.notices import notify

REMEDY = "Choose a teacher with the student's tokenizer."


class Source(NamedTuple):
    model: str
    tokenizer: str


class _Vocabulary(NamedTuple):
    tokens: dict[int, str]
    added_ids: set[int]
    """Those of special tokens, and of any others that the tokenizer's own algorithm lacks."""
    num_embeddings: int


def _read(source: Source, trust_remote_code: bool) -> _Vocabulary:
    from transformers import AutoConfig, AutoTokenizer

    config = AutoConfig.from_pretrained(source.model, trust_remote_code=trust_remote_code)
    tokenizer: Any = AutoTokenizer.from_pretrained(source.tokenizer, trust_remote_code=trust_remote_code)
    tokens = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    added_ids = set(tokenizer.get_added_vocab().values())
    if tokens.keys() <= added_ids:  # what transformers makes of a folder without one
        raise ValueError(f"{source.tokenizer} has no tokenizer")
    return _Vocabulary(tokens, added_ids, config.get_text_config().vocab_size)


def check_teacher(student: Source, teacher: Source, *, gives_ids: bool, trust_remote_code: bool) -> None:
    """With `gives_ids`, the student must also read the ids of the teacher's likeliest tokens.

    Models of one family pad their embeddings to different sizes and rename special tokens, so neither is
    refused.
    """
    try:
        own, theirs = (_read(each, trust_remote_code) for each in (student, teacher))
    except (OSError, ValueError) as error:  # a service may have a model that this machine cannot see
        notify(f"Cannot check that the teacher {teacher.model} has the student's tokenizer: {error}")
        return
    differing = sorted(index for index, token in own.tokens.items() if theirs.tokens.get(index) != token)
    if ordinary := [index for index in differing if index not in own.added_ids]:
        raise ConfigError(
            f"The teacher {teacher.model} reads {len(ordinary)} of the student's token ids as other tokens. "
            f"{_example(ordinary[0], own, theirs)} {REMEDY}"
        )
    for writer, reader, name in [(own, theirs, teacher.model), *[(theirs, own, student.model)] * gives_ids]:
        if max(writer.tokens) >= reader.num_embeddings:
            raise ConfigError(
                f"{name} has {reader.num_embeddings} token ids, and may be given id {max(writer.tokens)} "
                f"in distillation from {teacher.model}. {REMEDY}"
            )
    if differing:
        notify(
            f"The teacher {teacher.model} differs in {len(differing)} of the student's special tokens. "
            + _example(differing[0], own, theirs)
        )


def _example(index: int, own: _Vocabulary, theirs: _Vocabulary) -> str:
    other = repr(theirs.tokens[index]) if index in theirs.tokens else "no token"
    return f"Id {index} is {own.tokens[index]!r} to the student, and {other} to the teacher."
