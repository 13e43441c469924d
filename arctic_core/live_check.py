"""Checks a backend's maths from outside, against facts that hold for any causal model."""

import math
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from arctic_core.client import ArcticRLClient
from arctic_core.config import ArcticRLClientConfig
from arctic_core.errors import ArcticError, UnsupportedError
from arctic_core.losses import LinearLoss, PPOLoss
from arctic_core.samples import Floats, Sample

PROMPT_LENGTH, REPLY_LENGTH = 8, 16
TEMPERATURE = 1.5
LOGPROB_TOLERANCE = 0.02
# So far above any gradient that Adam moves by `lr / EPS` times its first moment, as SGD with momentum does.
EPS, MOMENTUM, MAX_NORM = 1e4, 0.5, 1.0
# Steps that change the mean log-prob by this little are linear, to well within the factor.
SMALL_CHANGE, FACTOR = 0.01, 1.25


class FaultError(Exception):
    pass


def smallest_job(config: ArcticRLClientConfig, training_gpus: int) -> ArcticRLClientConfig:
    """In fp32, because bf16 weights would round the small steps away."""
    shared = config.model_dump(
        include={"model_name", "backend", "url", "cortex", "backend_options", "device"}
    )
    shared |= config.model_dump(include={"trust_remote_code", "sampler", "lora", "startup_timeout_s"})
    needs_ray = training_gpus > 1 and config.comm_protocol == "inprocess"
    return ArcticRLClientConfig(
        **shared,
        comm_protocol="ray" if needs_ray else config.comm_protocol,
        training_gpus=training_gpus,
        dtype="float32",
        max_seq_len=2 * (PROMPT_LENGTH + REPLY_LENGTH),
        optimizer={"betas": (MOMENTUM, 0.0), "eps": EPS, "max_grad_norm": MAX_NORM},
    )


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise FaultError(fault)


def _gap(left: Any, right: Any) -> float:
    return float(np.abs(np.subtract(left, right)).mean())


class LiveCheck:
    def __init__(self, client: ArcticRLClient) -> None:
        self._client = client
        vocabulary = min(client.capabilities.vocab_size, 1000)
        tokens = (
            np.random.default_rng(0)
            .integers(vocabulary // 4, vocabulary, PROMPT_LENGTH + REPLY_LENGTH)
            .tolist()
        )
        self._prompt, self._reply = tokens[:PROMPT_LENGTH], tokens[PROMPT_LENGTH:]
        self._moment, self._num_steps = 0.0, 0
        self._norm = math.nan

    def results(self) -> Iterator[tuple[str, bool | None, str]]:
        """Each check's name, whether it passed (None if the backend refuses it), and what was found."""
        checks: dict[str, Callable[[], str]] = {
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
            except (FaultError, ArcticError) as error:
                yield name, False, str(error)

    def _sample(self, reply: list[int], **per_token: float) -> Sample:
        mask = np.arange(PROMPT_LENGTH + len(reply)) >= PROMPT_LENGTH
        return Sample(self._prompt + reply, mask, **{name: mask * value for name, value in per_token.items()})

    def _score(self, reply: list[int] | None = None, temperature: float = 1.0) -> Floats:
        scored = self._client.fwd_no_grad([self._sample(reply or self._reply)], temperature).result()
        return scored.logprobs[0][PROMPT_LENGTH:]

    def _sampler_gap(self, temperature: float = 1.0) -> float:
        params = {"max_tokens": REPLY_LENGTH, "ignore_eos": True, "temperature": temperature, "seed": 0}
        (reply,) = self._client.generate([self._prompt], params).result()
        return _gap(reply.logprobs, self._score(reply.token_ids, temperature))

    def _with_token(self, index: int, offset: int) -> list[int]:
        return [token - offset * (at == index) for at, token in enumerate(self._reply)]

    def _alignment(self) -> str:
        middle = REPLY_LENGTH // 2
        moved = np.abs(self._score() - self._score(self._with_token(middle, 1))) > 1e-3
        first = int(moved.argmax()) if moved.any() else None
        _require(first == middle, f"changing token {middle} first changes the log-prob at {first}")
        return "a token first changes its own log-prob"

    def _agreement(self) -> str:
        gap = self._sampler_gap()
        _require(gap <= LOGPROB_TOLERANCE, f"their log-probs of the same tokens differ by {gap:.3f}")
        return f"log-probs differ by {gap:.1e}"

    def _temperature(self) -> str:
        """Between rival tokens, a difference of log-probs is one of logits, which the temperature divides."""
        rivals = [self._with_token(REPLY_LENGTH - 1, offset) for offset in range(4)]
        plain, hot = (np.ptp([self._score(row, each)[-1] for row in rivals]) for each in (1.0, TEMPERATURE))
        found = plain / hot if hot else math.inf
        _require(
            math.isclose(found, TEMPERATURE, rel_tol=0.05),
            f"the trainer applies {TEMPERATURE} as {found:.2f}",
        )
        gap = self._sampler_gap(TEMPERATURE)
        _require(gap <= LOGPROB_TOLERANCE, f"at {TEMPERATURE}, sampler and trainer differ by {gap:.3f}")
        return f"both apply {TEMPERATURE}"

    def _step(self, asked_norm: float, change: float) -> float:
        """A step that should raise the mean log-prob by `change`. Returns what it did, over that."""
        if not math.isfinite(self._norm):
            raise UnsupportedError(
                "The backend reports no gradient norm, without which a step cannot be judged."
            )
        before, weight = self._score().mean(), asked_norm / self._norm / REPLY_LENGTH
        self._client.fwd_bwd([self._sample(self._reply, weights=weight)], LinearLoss())
        applied_norm = self._count_step(min(asked_norm, MAX_NORM))
        self._client.step(EPS * change / (applied_norm * self._norm)).result()
        return float(self._score().mean() - before) / change

    def _count_step(self, norm: float) -> float:
        """Every gradient here points one way, so Adam's first moment follows from their norms."""
        self._num_steps += 1
        self._moment = MOMENTUM * self._moment + (1 - MOMENTUM) * norm
        return self._moment / (1 - MOMENTUM**self._num_steps)

    def _gradient_scale(self) -> str:
        """A small step along the gradient changes the loss by its length times the gradient's true norm."""
        tiny = 1e-6  # below any clipping
        self._client.fwd_bwd([self._sample(self._reply, weights=tiny / REPLY_LENGTH)], LinearLoss())
        reported = self._client.step(0.0).result().grad_norm
        _require(reported != 0, "the gradient is zero")
        self._norm = reported / tiny
        self._count_step(reported if math.isfinite(reported) else 0.0)
        found = self._step(MAX_NORM / 2, SMALL_CHANGE)
        _require(
            1 / FACTOR < found < FACTOR,
            f"a step changes the loss by {found:.2f} times what its gradient norm implies",
        )
        return f"a step changes the loss by {found:.2f} times what its gradient norm implies"

    def _gradient_clipping(self) -> str:
        found = self._step(8 * MAX_NORM, SMALL_CHANGE)
        _require(
            1 / FACTOR < found < FACTOR,
            f"a step of 8 times max_grad_norm goes {found:.2f} times as far as it may",
        )
        return f"a step of 8 times max_grad_norm goes {found:.2f} times as far as it may"

    def _ratio_clipping(self) -> str:
        row = self._sample(self._reply, advantages=1.0)
        old = np.concatenate([np.zeros(PROMPT_LENGTH), self._score() - 1])
        self._client.fwd_bwd([Sample(row.token_ids, row.loss_mask, row.advantages, old)], PPOLoss())
        norm = self._client.step(0.0).result().grad_norm
        self._count_step(0.0)
        _require(not norm > 0, f"tokens whose ratio is past the clip have a gradient, of norm {norm:.2g}")
        return "tokens whose ratio is past the clip have no gradient"

    def _sync(self) -> str:
        for _ in range(8):
            self._step(MAX_NORM, 0.5)
            if (stale := self._sampler_gap()) > 5 * LOGPROB_TOLERANCE:
                break
        self._client.sync_weights().result()
        gap = self._sampler_gap()
        _require(gap <= LOGPROB_TOLERANCE, f"after a sync, sampler and trainer still differ by {gap:.3f}")
        _require(stale > 2 * LOGPROB_TOLERANCE, "the sampler follows the trainer without a sync")
        return f"it takes the sampler's gap from {stale:.2f} to {gap:.1e}"

    def _save_and_load(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            self._client.save_checkpoint(folder).result()
            try:
                state, saved = (self._moment, self._num_steps), self._score()
                self._step(MAX_NORM / 50, 0.2)  # mostly momentum, so that a lost optimizer state shows
                stepped = self._score()
                self._client.load_checkpoint(folder).result()
                _require(
                    _gap(self._score(), saved) < _gap(stepped, saved) / 20,
                    "a load does not restore the weights",
                )
                self._moment, self._num_steps = state
                self._step(MAX_NORM / 50, 0.2)
                repeats = _gap(self._score(), stepped) < _gap(stepped, saved) / 20
                _require(repeats, "a load does not restore the optimizer's state")
            finally:
                self._client.delete_checkpoint(folder).result()
        return "a step after a load repeats the step after the save"
