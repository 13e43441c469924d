"""What a client knows about its jobs, in a form that can travel to another process."""

from enum import StrEnum

from arctic_core.errors import StateError
from arctic_core.settings import Settings


class Role(StrEnum):
    """Listed in the order of creation."""

    SAMPLING = "sampling"
    LOG_PROB = "log_prob"
    TRAINING = "training"


class JobHandles(Settings):
    """The id of each role's job, or None where the role has no workers."""

    training: str | None = None
    sampling: str | None = None
    log_prob: str | None = None

    def get(self, role: Role) -> str | None:
        job_id: str | None = getattr(self, role)
        return job_id

    def require(self, role: Role, purpose: str = "This op") -> str:
        job_id = self.get(role)
        if job_id is None:
            raise StateError(
                f"{purpose} needs a {role} job, and this client has none ({role}_gpus=0). "
                f"Create the client with {role}_gpus=1."
            )
        return job_id


class Capabilities(Settings):
    """The limits of the running jobs. The client checks input against them before it sends anything."""

    vocab_size: int
    max_seq_len: int
    has_tokenizer: bool
    shares_prompts: bool
    """Whether a prefix common to several rows is computed once."""


class ServerState(Settings):
    """All that another process needs to attach to the same jobs."""

    jobs: JobHandles
    capabilities: Capabilities
    address: dict[str, str]
    """Where the jobs are, in terms that only their transport reads."""
