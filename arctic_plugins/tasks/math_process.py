"""math-verify in a process of its own.

Its time-outs are signals, which reach neither the threads that rewards run on nor a huge power that is being
worked out in C. So the kernel ends a comparison that takes too long. Run as a script, this is that process.
"""

import atexit
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

MAX_CPU_S, MAX_MEMORY_BYTES = 2, 2 << 30


class _Process:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, request: str) -> bytes:
        """Empty if the process cannot start."""
        with self._lock:
            # It ends with its input. In a session of its own, it does not get the terminal's Ctrl-C.
            self._child = child = self._child or subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            assert child.stdin
            assert child.stdout
            reply = b""
            try:
                with suppress(BrokenPipeError):
                    child.stdin.write(f"{request}\n".encode())
                    child.stdin.flush()
                    reply = child.stdout.readline()
            finally:
                if not reply:  # or else an interrupted caller's reply would go to the next
                    self.close()
            return reply

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(BrokenPipeError, ProcessLookupError), child:
                os.killpg(child.pid, signal.SIGKILL)


_process = _Process()
atexit.register(_process.close)
os.register_at_fork(after_in_child=_process.forget)


@lru_cache(maxsize=4096)
def are_equal(expected: str, given: str, num_decimals: int) -> bool | None:
    """Of two pieces of LaTeX. None if the comparison ran past its time or memory."""
    request = json.dumps([expected, given, num_decimals])
    if not (reply := _process.ask(request) or _process.ask(request)):
        raise RuntimeError("math-verify does not start; its error is above. Install arctic-plugins[onprem].")
    verdict: bool | None = json.loads(reply)
    return verdict


def _compare(expected: str, given: str, num_decimals: int) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify  # type: ignore[import-untyped]

    sides = [parse(f"${each}$", [LatexExtractionConfig()], parsing_timeout=0) for each in (expected, given)]
    return bool(verify(*sides, float_rounding=num_decimals, timeout_seconds=None))


def _serve() -> None:
    logging.disable(logging.WARNING)  # of its time-outs being off
    _compare(r"\frac{x}{2}", "0.5x + 1", 6)  # so that each fork starts with its imports done
    if sys.platform == "linux":
        hard_limit = resource.getrlimit(resource.RLIMIT_AS)[1]
        if hard_limit == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, hard_limit))
    while worker := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        if status not in (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT):
            return
        print("null", flush=True)
    for line in sys.stdin:
        # Processor time, so that a busy machine does not change a reward.
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
        verdict = _compare(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    _serve()
