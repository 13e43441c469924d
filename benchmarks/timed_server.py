"""The real server on a tiny model, with steps and marked generations replaced by waits of a known length.

A step waits for its learning rate, in seconds. `GET /counts` gives the traffic since the last call.
"""

import asyncio
import socket
import sys
from collections import Counter
from pathlib import Path

import uvicorn
from starlette.responses import JSONResponse
from transformers import LlamaConfig, LlamaForCausalLM

from arctic_core import Generation, LossResult, Op, StepResult
from arctic_core.server.app import create_app
from arctic_core.server.job_registry import RunningSubJob
from arctic_core.server.options import ServerOptions

TIMED_MAX_TOKENS, GENERATE_S = 7, 2.0
LARGE_BATCH_ROWS = 256

folder, mode = Path(sys.argv[1]), sys.argv[2]
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
LlamaForCausalLM(LlamaConfig(vocab_size=50_000, max_position_embeddings=4096, **sizes)).save_pretrained(
    folder / "model"
)
real_send = RunningSubJob.send


async def timed_send(self, op):
    if op.name is Op.STEP:
        await asyncio.sleep(op.learning_rate)
        return StepResult(0.0, 1, 0.0, False)
    if op.name is Op.GENERATE and op.sequences[0].max_tokens == TIMED_MAX_TOKENS:
        await asyncio.sleep(GENERATE_S)
        return [Generation([1], [-1.0], "", "length", 0)] * len(op.sequences)
    if op.name is Op.FORWARD_BACKWARD and len(op.batch.lengths) == LARGE_BATCH_ROWS:
        return LossResult(0.0, {"num_targets": 1.0})
    return await real_send(self, op)


RunningSubJob.send = timed_send
app = create_app(ServerOptions(folder / "data", mode == "cortex", (str(folder / "model"),)))
counts = Counter()


async def counting(scope, receive, send):
    if scope.get("path") == "/counts":
        await JSONResponse(counts)(scope, receive, send)
        return counts.clear()
    size = int(dict(scope.get("headers", ())).get(b"content-length", 0))
    counts.update(requests=1, polls="/requests/" in scope.get("path", ""), bytes=size)
    return await app(scope, receive, send)


listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(counting, log_level="error", timeout_keep_alive=75)).run([listener])
