"""What a client knows about its jobs, in a form that can travel to another process."""

from collections.abc import Mapping, Set
from enum import StrEnum, auto
from typing import Self

from pydantic import Field

from arctic_core.api.validated import Settings
from arctic_core.errors import StateError, UnsupportedError


class Role(StrEnum):
    """What a job does: it samples, scores with a frozen model, or trains. In the order of creation."""

    SAMPLING = "sampling"
    LOG_PROB = "log_prob"
    TRAINING = "training"


class JobHandles(Settings):
    """The id of each job, or None where it has no workers. A job's name is its role or its model's name."""

    training: str | None = None
    sampling: str | None = None
    log_prob: str | None = None
    models: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of(cls, ids: Mapping[str, str]) -> Self:
        roles = {str(role): ids[role] for role in Role if role in ids}
        return cls(**roles, models={name: job_id for name, job_id in ids.items() if name not in roles})

    @property
    def by_name(self) -> dict[str, str]:
        return {str(role): job_id for role in Role if (job_id := getattr(self, role))} | self.models

    def get(self, role: str) -> str | None:
        return self.by_name.get(role)

    def require(self, role: str, purpose: str = "This op") -> str:
        job_id = self.get(role)
        if job_id is None:
            raise StateError(
                f"{purpose} needs a {role} job, and this client has none ({role}_gpus=0). "
                f"Create the client with {role}_gpus=1."
            )
        return job_id


class Feature(StrEnum):
    """What a backend may lack."""

    SCORING = auto()
    ENTROPY = auto()
    TRAINING_TEMPERATURE = auto()
    REFERENCE_TEMPERATURE = auto()
    SAMPLING_TEMPERATURE = auto()
    UNFILTERED_LOGPROBS = auto()
    FILTERED_LOGPROBS = auto()
    LORA = auto()
    STEP_OPTIMIZER = auto()
    SCALAR_HEAD = auto()
    IN_FLIGHT_SYNC = auto()
    PENALTIES = auto()
    TOP_LOGPROBS = auto()
    TOP_K_SCORING = auto()
    REFERENCE_TOP_K = auto()
    CANDIDATE_SCORING = auto()
    IMAGES = auto()


# A backend that says nothing of these might ignore the settings behind them.
_OPT_IN = {Feature.LORA, Feature.STEP_OPTIMIZER, Feature.SCALAR_HEAD, Feature.IN_FLIGHT_SYNC}
_OPT_IN |= {Feature.PENALTIES, Feature.TOP_LOGPROBS, Feature.TOP_K_SCORING, Feature.REFERENCE_TOP_K}
_OPT_IN |= {Feature.CANDIDATE_SCORING, Feature.IMAGES}
SAMPLER_FEATURES = {
    Feature.SAMPLING_TEMPERATURE,
    Feature.UNFILTERED_LOGPROBS,
    Feature.FILTERED_LOGPROBS,
    Feature.LORA,
    Feature.IN_FLIGHT_SYNC,
    Feature.PENALTIES,
    Feature.TOP_LOGPROBS,
    Feature.IMAGES,
}


_ABILITIES = {
    Feature.SCORING: "score tokens with the policy",
    Feature.ENTROPY: "compute entropy",
    Feature.TRAINING_TEMPERATURE: "score or train at a temperature other than 1",
    Feature.REFERENCE_TEMPERATURE: (
        "score with the reference model at a temperature other than 1 (on Cortex, that needs "
        "requires=['reference_temperature'])"
    ),
    Feature.SAMPLING_TEMPERATURE: "report sampling log-probs at a temperature other than 1",
    Feature.UNFILTERED_LOGPROBS: "report log-probs from before filters (pass logprobs_mode='processed')",
    Feature.FILTERED_LOGPROBS: "report log-probs from after filters (pass logprobs_mode='tempered')",
    Feature.LORA: "train a LoRA adapter",
    Feature.STEP_OPTIMIZER: "take a step with other Adam settings than those in config.optimizer",
    Feature.SCALAR_HEAD: "run a model with a value or reward head",
    Feature.IN_FLIGHT_SYNC: "tell which weights drew which tokens after sync_weights(in_flight=True)",
    Feature.PENALTIES: "sample with presence_penalty, frequency_penalty or logit_bias",
    Feature.TOP_LOGPROBS: "report the likeliest tokens of a reply (top_logprobs)",
    Feature.TOP_K_SCORING: "score the likeliest tokens with a trained model",
    Feature.REFERENCE_TOP_K: "score the likeliest tokens with a frozen model",
    Feature.CANDIDATE_SCORING: "score or train on other tokens than a row's own, as top-k distillation does",
    Feature.IMAGES: "take images",
}


def scoring_features(
    temperature: float,
    *,
    reference: bool = False,
    entropy: bool = False,
    top_k: int = 0,
    candidates: bool = False,
) -> set[Feature]:
    wanted = {
        Feature.SCORING: not reference,
        Feature.ENTROPY: entropy,
        Feature.CANDIDATE_SCORING: candidates,
        Feature.REFERENCE_TOP_K if reference else Feature.TOP_K_SCORING: top_k > 0,
        Feature.REFERENCE_TEMPERATURE if reference else Feature.TRAINING_TEMPERATURE: temperature != 1,
    }
    return {feature for feature, needed in wanted.items() if needed}


def require_features(needed: Set[Feature], offered: Set[Feature]) -> None:
    if missing := sorted(_ABILITIES[feature] for feature in needed - offered):
        raise UnsupportedError(
            f"This backend cannot {', or '.join(missing)}. Change that setting, or use the onprem backend."
        )


class Capabilities(Settings):
    """The limits of the running jobs. The client checks input against them before it sends anything."""

    vocab_size: int
    max_seq_len: int
    has_tokenizer: bool
    shares_prompts: bool
    """Whether a prefix common to several rows is computed once."""
    features: frozenset[Feature] = frozenset(Feature) - _OPT_IN
    image_token_id: int | None = None
    """The placeholder for an image's features. None unless the model was loaded with `images=True`."""
    max_images_per_row: int | None = None

    def require(self, needed: Set[Feature]) -> None:
        require_features(needed, self.features)


class ServerState(Settings):
    """All that another process needs to attach to the same jobs."""

    jobs: JobHandles
    capabilities: Capabilities
    address: dict[str, str]
    """Where the jobs are, in terms that only their transport reads."""
    model_capabilities: dict[str, Capabilities] = Field(default_factory=dict)
    """Of each model in `config.models`."""
