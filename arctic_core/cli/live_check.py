"""Checks a backend's maths from outside, against facts that hold for any causal model."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.losses import LinearLoss, PPOLoss
from arctic_core.api.samples import Floats, Ints, Sample
from arctic_core.client.client import ArcticRLClient
from arctic_core.errors import ArcticError, UnsupportedError
from arctic_core.transports.http.job.job_spec import ModelFacts
from arctic_core.transports.http.job.service_settings import merged, vllm_settings

NUM_ROWS, PROMPT_LENGTH, REPLY_LENGTH, NUM_RIVALS = 4, 8, 16, 8
TEMPERATURE = 1.5
# With an eps so far above any gradient, Adam is SGD at the rate `lr / EPS`. The momentum is too small to
# bend a step, and only shows whether a load restores the optimizer.
EPS, MOMENTUM, MAX_NORM = 1e3, 0.01, 1.0
# So small that it acts only in a step whose rate is chosen for it.
WEIGHT_DECAY = 1e-11
# The bounds for a job without noise: on log-probs, on a step's size, and on the error in its effect.
MIN_TOLERANCE, MIN_CHANGE, MIN_FACTOR = 0.02, 0.01, 1.25
# For a job whose noise cannot be measured: about that of a real model in bf16.
ASSUMED_NOISE = 0.07
# Past this, noise alone takes most ratios out of PPO's clip range, and would hide faults from the checks.
MAX_NOISE = 0.3


class CheckFailedError(Exception):
    pass


def _smallest_on_cortex(config: ArcticRLClientConfig, training_gpus: int | None) -> dict[str, Any]:
    # The user's batch sizes and saved optimizer are for the run's number of GPUs, not for this job's.
    changes: dict[str, Any] = {"train_batch_size": None}
    given = config.cortex.training_config
    if "ds_config" in given:
        changes["ds_config"] = {"train_batch_size": None}
    if "checkpoint_id" in config.cortex.source:
        changes["load_optimizer_states"] = False
    passed = merged(given, changes)
    fewest = math.lcm(passed.get("ep_size", 1), passed.get("sp_size", 1))
    size = ModelFacts.read(config).weight_bytes
    vllm = vllm_settings(config, size, config.sampling_gpus, "sampling_gpus")
    return {
        "cortex": config.cortex.replace(training_config=passed),
        "training_gpus": fewest if training_gpus is None else training_gpus,
        "sampling_gpus": vllm.get("tensor_parallel_size", 1),
        "dtype": "bfloat16" if config.dtype == "auto" else config.dtype,
    }


def smallest_job(config: ArcticRLClientConfig, training_gpus: int | None) -> ArcticRLClientConfig:
    """It computes as the user's own job would, in the same precision."""
    shared = config.model_dump(
        include={"model_name", "backend", "url", "cortex", "backend_options", "device"}
    )
    shared |= config.model_dump(include={"trust_remote_code", "sampler", "lora", "startup_timeout_s"})
    shared |= {"dtype": config.dtype, "training_gpus": 1 if training_gpus is None else training_gpus}
    if config.backend == "cortex":
        shared |= _smallest_on_cortex(config, training_gpus)
    if config.comm_protocol != "inprocess":  # otherwise the number of workers decides
        shared["comm_protocol"] = config.comm_protocol
    return ArcticRLClientConfig(
        **shared,
        max_seq_len=2 * (PROMPT_LENGTH + REPLY_LENGTH),
        optimizer={
            "betas": (MOMENTUM, 0.0),
            "eps": EPS,
            "weight_decay": WEIGHT_DECAY,
            "max_grad_norm": MAX_NORM,
        },
    )


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise CheckFailedError(fault)


def _gap(left: Any, right: Any) -> float:
    return float(np.abs(np.subtract(left, right)).mean())


def _samples(rows: Ints, weight: float = 0.0) -> list[Sample]:
    mask = np.arange(rows.shape[1]) >= PROMPT_LENGTH
    return [Sample(row, mask, weights=mask * weight / rows[:, mask].size) for row in rows]


class LiveCheck:
    def __init__(self, client: ArcticRLClient) -> None:
        self._client = client
        vocabulary = min(client.capabilities.vocab_size, 1000)
        shape = max(NUM_ROWS, client.config.training_gpus), PROMPT_LENGTH + REPLY_LENGTH
        self._rows = np.random.default_rng(0).integers(vocabulary // 4, vocabulary, shape)
        self._noise = ASSUMED_NOISE
        """The standard deviation of the difference between two roundings of one log-prob."""
        self._first_gaps: dict[float, float] = {}
        self._keeps_small_updates = True

    def results(self) -> Iterator[tuple[str, bool | None, str]]:
        """Each check's name, whether it passed (None if the backend refuses it), and what was found."""
        checks: dict[str, Callable[[], str]] = {
            "rounding noise": self._measure_noise,
            "token alignment": self._alignment,
            "sampler against trainer": self._agreement,
            "temperature": self._temperature,
            "gradient scale": self._gradient_scale,
            "gradient clipping": self._gradient_clipping,
            "ratio clipping": self._ratio_clipping,
            "weight sync": self._sync,
            "save and load": self._save_and_load,
        }
        for name, check in checks.items():
            try:
                yield name, True, check()
            except UnsupportedError as error:
                yield name, None, str(error)
            except (CheckFailedError, ArcticError) as error:
                yield name, False, str(error)

    @property
    def _tolerance(self) -> float:
        return max(MIN_TOLERANCE, 3 * self._noise)

    def _score(self, rows: Ints | None = None, temperature: float = 1.0) -> Floats:
        scored = self._client.fwd_no_grad(_samples(self._rows if rows is None else rows), temperature)
        return np.stack(scored.result().logprobs)[:, PROMPT_LENGTH:]

    def _generate(self, temperature: float = 1.0) -> tuple[Ints, Floats]:
        params = {"max_tokens": REPLY_LENGTH, "ignore_eos": True, "temperature": temperature, "seed": 0}
        prompts = self._rows[:, :PROMPT_LENGTH]
        replies = self._client.generate(prompts, params).result()
        rows = np.hstack([prompts, [reply.token_ids for reply in replies]])
        return rows, np.array([reply.logprobs for reply in replies], np.float32)

    def _sampler_gap(self, temperature: float = 1.0) -> float:
        rows, logprobs = self._generate(temperature)
        return _gap(logprobs, self._score(rows, temperature))

    def _first_gap(self, temperature: float) -> float:
        if temperature not in self._first_gaps:
            self._first_gaps[temperature] = self._sampler_gap(temperature)
        return self._first_gaps[temperature]

    def _rivals(self, index: int) -> Ints:
        """Rows that differ in this token of the reply alone."""
        rows = np.tile(self._rows[0], (NUM_RIVALS, 1))
        rows[:, PROMPT_LENGTH + index] -= np.arange(NUM_RIVALS)
        return rows % self._client.capabilities.vocab_size

    def _step(self, rows: Ints, weight: float, rate: float) -> float:
        """One step on `weight` times the rows' mean log-prob. Returns the reported gradient norm."""
        self._client.fwd_bwd(_samples(rows, weight), LinearLoss())
        return self._client.step(rate).result().grad_norm

    def _grad_norm(self, rows: Ints) -> float:
        """That of the gradient of the rows' mean log-prob, as the backend reports it."""
        tiny = 1e-6  # below any clipping
        reported = self._step(rows, tiny, 0.0)
        if not math.isfinite(reported):
            raise UnsupportedError(
                "The backend reports no gradient norm, without which a step cannot be judged."
            )
        _require(reported != 0, "the gradient is zero")
        return reported / tiny

    def _shift_logprobs(self, rows: Ints, change: float, asked_norm: float = MAX_NORM / 2) -> None:
        """A step that should add `change` to the rows' mean log-prob."""
        norm = self._grad_norm(rows)
        rate = EPS * abs(change) / (min(asked_norm, MAX_NORM) * norm)
        self._step(rows, math.copysign(asked_norm / norm, change), rate)

    def _dither(self) -> None:
        """A bf16 checkpoint's weights lie mid-way between rounding boundaries, so a small step would
        change none of the bf16 copies that the model computes with. Weight decay spreads them out.
        """
        self._step(self._rows, 0.0, 0.0078 / WEIGHT_DECAY)
        if self._client.config.lora:  # it starts at zero, and a small output is rounded off the layer's own
            self._shift_logprobs(self._rows, 1.0)
            return
        before = self._score()
        self._step(self._rows, 0.0, 0.001 / WEIGHT_DECAY)  # too little to change a weight kept in bf16
        self._keeps_small_updates = _gap(before, self._score()) > 0

    def _measure_noise(self) -> str:
        """Over equal small steps the true log-probs run straight, and rounding scatters them."""
        for temperature in (1.0, TEMPERATURE):  # while the sampler still has the trainer's weights
            with suppress(UnsupportedError):
                self._first_gap(temperature)
        self._dither()
        path = []
        for _ in range(3):
            self._shift_logprobs(self._rows, 0.03)
            path.append(self._score())
        noise = float(np.diff(path, 2, axis=0).std()) / math.sqrt(3)
        _require(noise <= MAX_NOISE, f"between nearly equal weights, log-probs scatter by {noise:.2f}")
        self._noise = noise
        return f"{noise:.1e} in a log-prob, so two engines may differ by {self._tolerance:.3f}"

    def _alignment(self) -> str:
        middle = REPLY_LENGTH // 2
        moved = self._score(self._rivals(middle)).std(0) > max(1e-3, 4 * self._noise)
        first = int(moved.argmax()) if moved.any() else None
        _require(first == middle, f"changing token {middle} first changes the log-prob at {first}")
        return "a token first changes its own log-prob"

    def _agreement(self) -> str:
        gap = self._first_gap(1.0)
        _require(gap <= self._tolerance, f"their log-probs of the same tokens differ by {gap:.3f}")
        return f"log-probs differ by {gap:.1e}"

    def _temperature(self) -> str:
        """Between rival tokens, a difference of log-probs is one of logits, which the temperature divides."""
        rivals = self._rivals(REPLY_LENGTH - 1)
        plain, hot = (float(self._score(rivals, each)[:, -1].std()) for each in (1.0, TEMPERATURE))
        found = plain / hot if hot else math.inf
        _require(
            abs(plain - TEMPERATURE * hot) <= max(0.05 * plain, 2 * self._noise),
            f"the trainer applies {TEMPERATURE} as {found:.2f}",
        )
        gap = self._first_gap(TEMPERATURE)
        _require(gap <= self._tolerance, f"at {TEMPERATURE}, sampler and trainer differ by {gap:.3f}")
        return f"both apply {TEMPERATURE}"

    def _judge_step(self, asked_norm: float, report: str) -> str:
        """A small step along the gradient changes the loss by its length times the gradient's true norm."""
        before = self._score()
        error = self._noise / math.sqrt(before.size)
        change = max(MIN_CHANGE, 20 * error)
        self._shift_logprobs(self._rows, change, asked_norm)
        found, factor = float((self._score() - before).mean()) / change, MIN_FACTOR + 4 * error / change
        report = report.format(found)
        if found <= 1 / factor and not self._keeps_small_updates:
            raise UnsupportedError(
                f"{report}, but this cannot be judged: the job loses small updates, as when its optimizer "
                "keeps the weights in bf16."
            )
        _require(1 / factor < found < factor, report)
        return report

    def _gradient_scale(self) -> str:
        return self._judge_step(
            MAX_NORM / 2, "a step changes the loss by {:.2f} times what its gradient norm implies"
        )

    def _gradient_clipping(self) -> str:
        return self._judge_step(
            8 * MAX_NORM, "a step of 8 times max_grad_norm goes {:.2f} times as far as it may"
        )

    def _ratio_clipping(self) -> str:
        old = np.pad(self._score() - max(1, 10 * self._noise), ((0, 0), (PROMPT_LENGTH, 0)))
        samples = [
            Sample(row.token_ids, row.loss_mask, row.loss_mask * 1.0, logprobs)
            for row, logprobs in zip(_samples(self._rows), old, strict=True)
        ]
        self._client.fwd_bwd(samples, PPOLoss())
        norm = self._client.step(0.0).result().grad_norm
        _require(not norm > 0, f"tokens whose ratio is past the clip have a gradient, of norm {norm:.2g}")
        return "tokens whose ratio is past the clip have no gradient"

    def _sync(self) -> str:
        rows, logprobs = self._generate()
        for _ in range(8):  # away from the sampler's own replies, which parts the two soonest
            self._shift_logprobs(rows, -max(0.5, 2 * self._tolerance))
            if _gap(logprobs, self._score(rows)) > 8 * self._tolerance:
                break
        stale = self._sampler_gap()
        self._client.sync_weights().result()
        gap = self._sampler_gap()
        _require(gap <= self._tolerance, f"after a sync, sampler and trainer still differ by {gap:.3f}")
        _require(stale > 2 * self._tolerance, "the sampler follows the trainer without a sync")
        return f"it takes the sampler's gap from {stale:.2f} to {gap:.1e}"

    def _save_and_load(self) -> str:
        norm, change = self._grad_norm(self._rows), max(0.2, 4 * self._tolerance)
        self._step(self._rows, MAX_NORM / 2 / norm, 0.0)

        def coast() -> Floats:
            """By momentum alone, so that a lost optimizer state shows."""
            self._step(self._rows, 0.0, EPS * change / (MOMENTUM * MAX_NORM / 2 * norm))
            return self._score()

        with tempfile.TemporaryDirectory() as folder:
            self._client.save_checkpoint(folder).result()
            try:
                saved, stepped = self._score(), coast()
                near = max(_gap(stepped, saved) / 20, 1.5 * self._noise)
                self._client.load_checkpoint(folder).result()
                _require(_gap(self._score(), saved) < near, "a load does not restore the weights")
                if self._client.config.cortex.training_config.get("load_optimizer_states") is False:
                    return "a load restores the weights; this job is set to load no optimizer"
                _require(_gap(coast(), stepped) < near, "a load does not restore the optimizer's state")
            finally:
                self._client.delete_checkpoint(folder).result()
        return "a step after a load repeats the step after the save"
