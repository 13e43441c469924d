"""The teacher of SkyRL's `main_opd`, as a frozen model on the backend in place of its vLLM servers."""

import asyncio
from collections.abc import Callable
from typing import Any

from skyrl.train.opd.config import TeacherConfig

from arctic_core import Model, Sample
from arctic_plugins.adapter import remote_backend, vllm_settings
from arctic_plugins.skyrl.placement import engine_gpus

TEACHER = "teacher"


def models(cfg: Any) -> dict[str, Any]:
    """The entry of `models`, if the run launches a teacher."""
    teacher = getattr(cfg.trainer, "teacher", None)
    if not isinstance(teacher, TeacherConfig) or teacher.backend != "skyrl":
        return {}
    engine, prefix = teacher.inference_engine, "trainer.teacher.inference_engine."
    table = {"model_dtype": remote_backend.PRECISIONS}
    remote_backend.refuse(remote_backend.unsupported(table, vars(engine).get, prefix))
    from_vllm, ignored = vllm_settings.engine_settings(
        f"{prefix}engine_init_kwargs", engine.engine_init_kwargs
    )
    remote_backend.name_ignored(ignored)
    dtype = "float32" if engine.model_dtype in remote_backend.FP32 else from_vllm.get("dtype")
    return {TEACHER: {"model_name": teacher.model, "gpus": engine_gpus(engine), "dtype": dtype}}


class TeacherDeployment:
    """What `SkyRLTeacherClient` asks of the client that `launch_teacher` returns."""

    def __init__(self, model: Callable[[], Model]) -> None:
        """SkyRL launches its teacher first, so `model` is called only once the backend has started."""
        self._model = model
        self._rows: list[Sample] = []
        self._scoring: asyncio.Task[Any]

    async def sample(self, request: dict[str, Any]) -> dict[str, Any]:
        """The rows of a group arrive together, and go in one call so that they share their prompt."""
        (chunk,) = request["json"]["prompt"]["chunks"]
        index = len(self._rows)
        self._rows.append(Sample(chunk["tokens"]))
        if index == 0:
            self._scoring = asyncio.create_task(self._score())
        return {"prompt_logprobs": (await self._scoring)[index].tolist()}

    async def _score(self) -> Any:
        rows, self._rows = self._rows, []
        return (await self._model().fwd_no_grad(rows)).logprobs

    async def teardown(self) -> None:
        """The experiment ends the backend's jobs."""
