"""Which failures are retried, following section 3.5 of Cortex Training's REST reference."""

import email.utils
import re
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import httpx

from arctic_core.wire.cortex import NO_SUCH_JOB
from arctic_core.wire.native import OUT_OF_TURN

# After one of these, the request may have been carried out.
AMBIGUOUS = {408, 500, 502, 503, 504}
RETRIED = AMBIGUOUS | {307, 308, 404, 409, 429}
NEW_JOB_S = 120.0
# About as long as the SDK's ten retries take.
REFUSAL_PATIENCE_S = 60.0
JOB_ENDED = {"failed", "cancelled", "canceled", "cancelling", "terminated", "done", "completed", "succeeded"}


class Verdict(Enum):
    FINAL = auto()
    REFUSAL = auto()
    """The service is there, and may change its mind."""
    OUTAGE = auto()
    ASK_THE_JOB = auto()
    """A restarting gateway and a job that has ended give the same answer."""


def state_of(reply: Mapping[str, Any]) -> str:
    return str(reply.get("status", "")).lower().removeprefix("job_state_").removeprefix("request_state_")


def job_in(path: str) -> str:
    return re.split("[/:]", path.removeprefix("/"))[0]


def is_about_request(reply: Mapping[str, Any], text: str) -> bool:
    """Whether the caller must send something else. The service may wrap a chunk group's code in text."""
    return "chunk_group_" in text or reply.get("code") == OUT_OF_TURN


def judge(
    method: str, path: str, status: int, reply: Mapping[str, Any], text: str, job_age_s: float
) -> Verdict:
    """`job_age_s` is infinite for a job that this client did not create."""
    if status not in RETRIED or is_about_request(reply, text):
        return Verdict.FINAL
    if status not in (404, 409):
        return Verdict.OUTAGE
    codes = {str(reply[key]) for key in ("code", "error_code") if reply.get(key)}
    if status == 404:
        # A route outside the endpoint, or a checkpoint, can simply be absent.
        if path.startswith("/api/") or method == "DELETE" or (codes and "/checkpoints/" in path):
            return Verdict.FINAL
        if NO_SUCH_JOB in codes:
            return Verdict.OUTAGE if job_age_s < NEW_JOB_S else Verdict.FINAL
    is_under_job = not path.startswith("/api/") and path.removeprefix("/") != job_in(path)
    return Verdict.ASK_THE_JOB if is_under_job else Verdict.OUTAGE


def is_untrusted(error: BaseException | None) -> bool:
    """A certificate that fails once fails every time."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def retry_after(response: httpx.Response) -> float:
    value = response.headers.get("retry-after", "")
    with suppress(ValueError):
        if value.isdigit():
            return float(value)
        return email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    return 0
