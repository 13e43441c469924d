"""Fences off a request that the network has held up while training has moved on.

Each request that changes the gradient or the weights takes a turn, and says how many turns its sender has
seen. A sender that is merely behind learns the count from the refusal and sends again. Nobody sends an
abandoned request again, so it never runs.
"""

from arctic_core.ops.definitions import Op
from arctic_core.server.options import HttpError
from arctic_core.wire.native import OUT_OF_TURN

ADDING = {Op.FORWARD_BACKWARD, "fwd-bwd"}
CLEARING = {Op.STEP, Op.DISCARD_GRADIENTS, "load"}


class Turns:
    def __init__(self) -> None:
        self.count = 0
        self._cleared_at = 0

    def take(self, name: str, num_seen: int | None) -> None:
        if name not in ADDING and name not in CLEARING:
            return
        # Several clients may add to one gradient without knowing of each other.
        if num_seen is not None and num_seen < (self._cleared_at if name in ADDING else self.count):
            raise HttpError(
                409, f"Training has moved on since this {name} was sent.", OUT_OF_TURN, turn=self.count
            )
        self.count += 1
        if name in CLEARING:
            self._cleared_at = self.count
