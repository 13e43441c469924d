"""Start-up checks of a Cortex job's maths, for what its documents leave open. None changes the model."""

import logging
import math
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from arctic_core.api.batch import Batch
from arctic_core.api.jobs import Feature
from arctic_core.api.linearize import LINEAR_LOSS
from arctic_core.api.losses import PPOLoss
from arctic_core.api.samples import Floats, Sample
from arctic_core.api.sampling_params import SamplingParams, SequenceRequest
from arctic_core.errors import BackendError, UnsupportedError
from arctic_core.ops.definitions import Forward
from arctic_core.transports.http.connection.rest import RefusedError
from arctic_core.transports.http.cortex.dialect import CortexDialect
from arctic_core.transports.http.cortex.images import probe_samples
from arctic_core.transports.http.cortex.payloads import UnreadableLogprobsError, number
from arctic_core.transports.http.job.remote_job import WorkFailedError

T = TypeVar("T")
logger = logging.getLogger(__name__)

# What no version of the API offers. The rest is probed.
NEVER = frozenset(
    {
        Feature.ENTROPY,
        Feature.REFERENCE_TEMPERATURE,
        Feature.STEP_OPTIMIZER,
        Feature.SCALAR_HEAD,
        Feature.IN_FLIGHT_SYNC,
        Feature.TOP_K_SCORING,
        Feature.CANDIDATE_SCORING,
    }
)
PROBE_LENGTH, PROBE_TEMPERATURE = 16, 4.0
# Far below any real log-prob, so that every token is clipped and has no gradient.
CLIPPED_OLD_LOGPROB = -70.0
CLIP = 0.5


async def _if_supported(attempt: Awaitable[T]) -> T | None:
    """None if the service says no, or answers in a form that we cannot read. A network fault is raised."""
    try:
        return await attempt
    except (WorkFailedError, UnreadableLogprobsError):
        return None
    except RefusedError as error:
        if error.status not in (400, 422, 501):
            raise
        return None


def _agree(left: Floats, right: Floats) -> bool:
    """For [copies, tokens] of one row. Noise shows between copies; a shift, as about the values' spread."""
    noise = max(float(np.abs(np.diff(each, axis=0)).mean()) for each in (left, right))
    spread = float(np.abs(np.diff(left)).mean())
    return bool(np.abs(left - right).mean() <= max(3 * noise, spread / 4, 1e-3))


class Probes:
    def __init__(self, dialect: CortexDialect, architecture: Mapping[str, Any]) -> None:
        self._dialect, self._architecture = dialect, architecture
        limits = dialect.capabilities
        vocabulary, length = min(limits.vocab_size, 1000), max(2, min(PROBE_LENGTH, limits.max_seq_len - 1))
        self._token_ids = np.random.default_rng(0).integers(vocabulary // 4, vocabulary, length)
        # A rank that held only filler would add a zero to each metric that is averaged over the ranks.
        self._num_copies = max(2, dialect.quirks.num_ranks)

    def _unweighted(self, mask: NDArray[np.bool_] | None = None) -> Batch:
        row = Sample(self._token_ids, mask, weights=np.zeros(len(self._token_ids)))
        return LINEAR_LOSS.batch([row] * self._num_copies)

    async def run(self) -> frozenset[Feature]:
        """Updates the dialect's quirks, and returns the features that work."""
        jobs, features = self._dialect.jobs, {Feature.LORA}
        if jobs.training:
            await self._measure_loss_scale()
            if (logprobs := await self._find_scoring(jobs.training)) is not None:
                features.add(Feature.SCORING)
                await self._check_alignment(logprobs)
                if await self._trains_at_temperature(jobs.training, logprobs):
                    features.add(Feature.TRAINING_TEMPERATURE)
        if jobs.training and self._dialect.config.images:
            await self._check_images(jobs.training)
            features.add(Feature.IMAGES)
        if jobs.sampling:
            features |= await self._sampler_features(jobs.sampling) | {
                Feature.PENALTIES,
                Feature.TOP_LOGPROBS,
            }
        if jobs.log_prob:
            features.add(Feature.REFERENCE_TOP_K)
        return frozenset(features)

    async def _measure_loss_scale(self) -> None:
        """A fully clipped batch has a known loss, which shows old log-probs, clipping and scale at once."""
        dialect, ranks, length = self._dialect, self._dialect.quirks.num_ranks, len(self._token_ids)
        # Each other rank gets one token, so that a mean of the ranks' own means gives another loss.
        rows = [(self._token_ids, (length - 2 + ranks) / (length - 1))]
        rows += [(self._token_ids[:2], 0.0)] * (ranks - 1)
        loss = PPOLoss(clip_high=CLIP)
        batch = loss.batch(
            [
                Sample(ids, advantages=[advantage] * len(ids), old_logprobs=[CLIPPED_OLD_LOGPROB] * len(ids))
                for ids, advantage in rows
            ]
        )
        found = number(await dialect.grpo(batch, loss, 1.0), "avg_loss") or math.nan
        scale = next((s for s in (1, ranks) if math.isclose(found, -(1 + CLIP) * s, rel_tol=0.01)), None)
        if scale is None:
            raise BackendError(
                f"The service's grpo loss is {found:g} on a batch where it must be {-(1 + CLIP):g}: it "
                "ignores old log-probs or clipping, or scales the loss in an unknown way. Training on it "
                "would be wrong."
            )
        if scale != 1:
            logger.warning(
                "The service reports %d times the loss on %d training GPUs, as if it summed their losses. "
                "The loss that you see is corrected, and the gradient is left alone. To check that the "
                "gradient is right, run `arctic-rl doctor --live --training-gpus %d` with these settings.",
                *[ranks] * 3,
            )
        dialect.quirks = dialect.quirks.replace(loss_scale=scale)

    async def _score(self, job_id: str, temperature: float = 1.0) -> Floats:
        op = Forward(self._unweighted(), temperature, ("logprobs",))
        logprobs = (await self._dialect.forward(job_id, op))["logprobs"]
        if not (logprobs.any() and np.isfinite(logprobs).all()):
            raise UnreadableLogprobsError(f"Sub-job {job_id} gives log-probs that are all 0, or not finite.")
        return logprobs.reshape(self._num_copies, -1)

    async def _find_scoring(self, job_id: str) -> Floats | None:
        if (logprobs := await _if_supported(self._score(job_id))) is not None:
            return logprobs
        self._dialect.quirks = self._dialect.quirks.replace(has_forward=False)
        return await _if_supported(self._score(job_id))

    async def _check_alignment(self, trainer_logprobs: Floats) -> None:
        jobs = self._dialect.jobs
        if job_id := jobs.log_prob or jobs.sampling:
            attempt = self._score(job_id)
            logprobs = await (attempt if jobs.log_prob else _if_supported(attempt))
            if logprobs is not None and not _agree(trainer_logprobs, logprobs):
                raise BackendError(
                    "The service's trainer and sampler give different log-probs for the same tokens, as "
                    "if they were shifted. Training on it would be wrong."
                )

    async def _trains_at_temperature(self, job_id: str, plain: Floats) -> bool:
        """It must change the scores, and in forward-backward as in forward."""
        hot = await _if_supported(self._score(job_id, PROBE_TEMPERATURE))
        if hot is None or _agree(plain, hot):
            return False
        # Some log-probs rise and some fall. Over all the tokens, their mean may move by less than the noise.
        shifts = (hot - plain).mean(0)
        chosen = shifts / shifts[np.abs(shifts).argmax()] > 0.25
        batch = self._unweighted(np.concatenate([[False], chosen]))
        result = await _if_supported(self._dialect.grpo(batch, LINEAR_LOSS, PROBE_TEMPERATURE))
        # The loss reports its tokens' mean negative log-prob as "entropy".
        entropy = result and number(result, "entropy")
        return bool(entropy and abs(entropy + hot[:, chosen].mean()) < abs(shifts[chosen].mean()) / 4)

    async def _check_images(self, job_id: str) -> None:
        """Support for them is not in every version, and one without it may take the rows as text."""
        samples = probe_samples(self._architecture, self._token_ids[: PROBE_LENGTH // 2])
        ops = [Forward(Batch.of([each] * self._num_copies), 1.0, ("logprobs",)) for each in samples]
        scores = [await _if_supported(self._dialect.forward(job_id, op)) for op in ops]
        if scores[0] and scores[1]:
            black, white = (each["logprobs"].reshape(self._num_copies, -1) for each in (scores[0], scores[1]))
            noise = max(float(np.abs(np.diff(each, axis=0)).mean()) for each in (black, white))
            if np.abs(black - white).mean() > max(3 * noise, 1e-3):
                return
        raise UnsupportedError(
            "This version of Cortex Training refuses images, or gives the same log-probs whatever they show. "
            "Use the onprem backend."
        )

    async def _sampler_features(self, job_id: str) -> set[Feature]:
        """With one candidate, a log-prob from after the filters is 0, and one from before them is not."""
        request = SequenceRequest(self._token_ids, SamplingParams(top_k=1), 1, 0)
        requests = [
            replace(request, prompt=self._token_ids[:length]) for length in (1, len(self._token_ids) - 1)
        ]
        replies = await self._dialect.generate_part(job_id, requests)
        if any(reply.logprobs[0] > -1e-6 for reply in replies):
            return {Feature.FILTERED_LOGPROBS, Feature.SAMPLING_TEMPERATURE}
        return {Feature.UNFILTERED_LOGPROBS}
