"""The engine process: SkyRL's request loop around our backend."""

import os
import signal
import sys
import time
from typing import Any

from skyrl.tinker import engine
from skyrl.tinker.config import EngineConfig
from skyrl.tinker.db_models import ModelDB
from sqlmodel import Session

from arctic_core import InputError
from arctic_plugins.tinker import upstream
from arctic_plugins.tinker.backend import ArcticBackend, ArcticBackendConfig

# SkyRL's own tenth of a second would be added to each call. Right after work, more is likely.
SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.005, 0.1
MODEL_RECORD_TIMEOUT_S = 10


class ArcticEngine(engine.TinkerEngine):
    _last_work = 0.0

    def process_create_model(self, model_id: str, request_data: Any) -> Any:
        """SkyRL would train its own model, whichever the client has named."""
        if (named := self._base_model_of(model_id)) != self.config.base_model:
            raise InputError(f"This server has the base model {self.config.base_model!r}, not {named!r}.")
        return super().process_create_model(model_id, request_data)

    def _base_model_of(self, model_id: str) -> str:
        deadline = time.monotonic() + MODEL_RECORD_TIMEOUT_S
        while time.monotonic() < deadline:  # the API process commits the request before the model's record
            with Session(self.db_engine) as session:
                if record := session.get(ModelDB, model_id):
                    return str(record.base_model)
            time.sleep(SHORTEST_PAUSE_S)
        raise InputError(f"The server has no record of the model {model_id}. Create it again.")

    def process_batch_requests(self, requests: Any, *arguments: Any, **keywords: Any) -> None:
        super().process_batch_requests(requests, *arguments, **keywords)
        self._last_work = time.monotonic() if requests else self._last_work

    def process_single_requests(self, requests: Any) -> None:
        super().process_single_requests(requests)
        self._last_work = time.monotonic() if requests else self._last_work

    def process_pending_requests(self) -> None:
        parent = os.getppid()
        while os.getppid() == parent:
            self.process_pending_requests_once()
            idle_s = time.monotonic() - self._last_work
            time.sleep(min(LONGEST_PAUSE_S, max(SHORTEST_PAUSE_S, idle_s / 10)))


def main() -> None:
    # An orderly exit releases the jobs. The API process passes Ctrl-C on as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    upstream.set_backend(ArcticBackend, ArcticBackendConfig)
    ArcticEngine(EngineConfig.model_validate_json(sys.argv[1])).run()


if __name__ == "__main__":
    main()
