"""Proxy handlers that make our stand-in behave as another Cortex service might."""

import base64
import json

import numpy as np

from arctic_core.wire import chunks, frames
from tests.support.servers import Reply


def editing(request=None, result=None):
    """A service that differs from ours: `request` and `result` change decoded payloads in place."""

    def edit(frame, kind, change):
        value, _ = frames.decode(bytes(chunks.join([frame], kind)))
        change(value)
        return b"".join(chunks.split(frames.encode(value), kind, 1 << 30, "fwd-bwd")[0])

    def handle(call):
        if request and call.route in ("forward-backward", "generate"):
            call.body = edit(call.body, "request_chunk", request)
        reply = call.forward()
        if result and "/requests/" in call.path and (status := json.loads(reply.body)).get("events"):
            frame = edit(base64.b64decode(status["events"][0]["payload_b64"]), "result_chunk", result)
            # As the newest service sends a forward's result.
            return Reply.of(
                {"status": "REQUEST_STATE_DONE", "result": {"payload_b64": base64.b64encode(frame).decode()}}
            )
        return reply

    return handle


def on_ranks(num_ranks, sums_losses, scales_gradient=False):
    """Snowflake's open server sums the ranks' losses, and averages their gradients and their metrics."""
    busy_shares = []

    def request(payload):
        if context := payload.get("context"):
            busy_shares.append(
                np.mean([rows.any() for rows in np.array_split(context["loss_mask"], num_ranks)])
            )
            if scales_gradient:
                context["advantages"] = context["advantages"] * num_ranks

    def result(reply):
        if "avg_loss" in reply:
            reply["avg_loss"] *= num_ranks if sums_losses else 1
            reply["metrics"] = {name: value * busy_shares[-1] for name, value in reply["metrics"].items()}

    return editing(request, result)


def noisy(deviation):
    """Like a GPU's kernels, it never gives the same log-probs twice."""
    rng = np.random.default_rng(0)

    def result(reply):
        if "logprobs" in reply:
            reply["logprobs"] = reply["logprobs"] + rng.normal(0, deviation, reply["logprobs"].shape)

    return result
