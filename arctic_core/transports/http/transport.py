"""Creates, guards and releases a job on Cortex Training or on `arctic-rl serve`.

A job holds one trained model, so each further model has a job and a transport of its own.
"""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Capabilities, Feature, JobHandles, Role, ServerState, require_features
from arctic_core.errors import ArcticError, BackendError, ConfigError
from arctic_core.ops.definitions import Request, SyncWeights
from arctic_core.ops.transport import Transport
from arctic_core.run_events import report_activity
from arctic_core.transports.http.connection.endpoint import Endpoint, find_endpoint
from arctic_core.transports.http.connection.rest import RefusedError, RestClient
from arctic_core.transports.http.cortex import images, probes
from arctic_core.transports.http.cortex.dialect import CortexDialect, ServiceQuirks
from arctic_core.transports.http.dialect import Dialect
from arctic_core.transports.http.job import job_spec
from arctic_core.transports.http.job.job_spec import ModelFacts
from arctic_core.transports.http.job.ownership import Ownership
from arctic_core.transports.http.job.remote_job import RemoteJob
from arctic_core.transports.http.native_dialect import NativeDialect
from arctic_core.wire.frames import parse_json
from arctic_core.wire.native import EXTENSIONS

logger = logging.getLogger(__name__)

KEEP_ALIVES_PER_IDLE_TIMEOUT = 4
OTHER = "other:"
MODELS_PATH = "/api/v2/cortex-training/models"


class _Plan(NamedTuple):
    rest: RestClient
    offer: dict[str, Any]
    model: ModelFacts | None
    own: ArcticRLClientConfig | None
    """None if there is only a reference, and that has a job of its own."""
    others: dict[str, "_Plan"]


def _handles(job: dict[str, Any], roles: list[Role]) -> JobHandles:
    """Sub-jobs are numbered by type in the order of creation, so a second sampler is the reference."""
    ids = sorted(str(sub_job["sub_job_id"]) for sub_job in job.get("sub_jobs", ()))
    others = [each for kind in (":sampling:", ":log_prob:") for each in ids if kind in each]
    ordered = others + [each for each in ids if ":training:" in each]
    if len(ordered) != len(roles):
        raise BackendError(f"The service lists the sub-jobs {ids} for the roles {', '.join(roles)}.")
    return JobHandles.of(dict(zip(roles, ordered, strict=True)))


def _refuse_what_cortex_lacks(config: ArcticRLClientConfig) -> None:
    job_spec.refuse_engine_settings(config)
    images.refuse_settings(config)
    with_reference_job = {Feature.REFERENCE_TEMPERATURE} if config.log_prob_gpus else set()
    require_features(config.features, set(Feature) - probes.NEVER | with_reference_job)


class HttpTransport(Transport):
    ops = NativeDialect.handled_ops() & CortexDialect.handled_ops()

    def __init__(self, config: ArcticRLClientConfig) -> None:
        if config.backend_options or config.trust_remote_code or config.cpu_threads:
            raise ConfigError(
                "A server takes no backend_options, cpu_threads or trust_remote_code. Leave them unset."
            )
        if config.sampler not in ("auto", "arctic"):
            raise ConfigError(f"A server has its own sampler. Leave sampler={config.sampler!r} out.")
        if config.lora and config.lora.adapter_path:
            raise ConfigError("A server cannot read lora.adapter_path. Merge that adapter into the model.")
        super().__init__(config)
        self._rest: RestClient | None = None
        self._dialect: Dialect | None = None
        self._ownership: Ownership | None = None
        self._others: dict[str, HttpTransport] = {}
        self._routes: dict[str, HttpTransport] = {}
        """The same by their jobs' ids."""
        self._keeping_alive: asyncio.Task[None] | None = None

    async def _survey(self) -> tuple[RestClient, dict[str, Any], ModelFacts | None]:
        """The service's offer and, unless it is our own server, what the model is like."""
        config = self.config
        rest = self._rest = RestClient(await asyncio.to_thread(find_endpoint, config))
        hardware = {"hardware": config.cortex.hardware} if config.cortex.hardware else None
        offer = await rest.call("GET", "/capacity", params=hardware)
        if set(EXTENSIONS) <= set(offer.get("arctic_extensions", ())):
            return rest, offer, None
        _refuse_what_cortex_lacks(config)
        if 0 < (most := float(offer.get("max_total_gpus", -1))) < self._num_gpus:
            raise ConfigError(
                f"The job needs {self._num_gpus} GPUs, and the account may use {most:g}. Ask for fewer."
            )
        with suppress(RefusedError):  # an older service has no list, and refuses an unknown model later
            listed = (await rest.call("GET", MODELS_PATH)).get("models") or ()
            job_spec.check_listed(config.model_name, [rest.clean(each.get("name")) for each in listed])
        model = await asyncio.to_thread(ModelFacts.read, config)
        images.refuse_model(config, model.architecture)
        return rest, offer, model

    def _other_configs(self, *, has_reference_job: bool) -> dict[str, ArcticRLClientConfig]:
        configs = {name: self.config.for_model(name) for name in self.config.models}
        reference = job_spec.reference_job_config(self.config) if has_reference_job else None
        return configs | ({Role.LOG_PROB: reference} if reference else {})

    async def _plan(self) -> _Plan:
        """Checks every job's settings, before any job is created."""
        rest, offer, model = await self._survey()
        configs = self._other_configs(has_reference_job=model is not None)
        own: ArcticRLClientConfig | None = self.config
        if Role.LOG_PROB in configs:
            own = self.config.replace(log_prob_gpus=0) if self.config.roles != [Role.LOG_PROB] else None
        if own:
            job_spec.job_body(own, model)
        self._others = {name: HttpTransport(config) for name, config in configs.items()}
        return _Plan(
            rest, offer, model, own, {name: await each._plan() for name, each in self._others.items()}
        )

    @property
    def _num_gpus(self) -> int:
        return sum(job.num_gpus for job in self.config.jobs.values())

    def check_settings(self) -> None:
        if self.config.backend != "cortex":
            return
        for config in (self.config, *self._other_configs(has_reference_job=True).values()):
            _refuse_what_cortex_lacks(config)
            job_spec.job_body(config, ModelFacts.of(config, {}, 0))

    async def preflight(self) -> str:
        try:
            rest, offer, model, *_ = await self._plan()
        finally:
            await self.close()
        kind = "an arctic-rl server" if model is None else "the Cortex API"
        access = "takes the token" if rest.endpoint.token_source else "answers"
        free = f"; {float(offer['available_gpus']):g} GPUs are free" if "available_gpus" in offer else ""
        where = urlsplit(rest.endpoint.url).netloc
        return f"{kind} at {where} {access}; the job needs {self._num_gpus} GPUs{free}"

    async def create_jobs(self) -> ServerState:
        return await self._create_all(await self._plan())

    async def _create_all(self, plan: _Plan) -> ServerState:
        try:
            async with asyncio.TaskGroup() as starting:
                tasks = {
                    name: starting.create_task(each._create_all(plan.others[name]))
                    for name, each in self._others.items()
                }
                state = await self._create(plan.rest, plan.own, plan.offer, plan.model) if plan.own else None
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        others = {name: task.result() for name, task in tasks.items()}
        for name, other in others.items():
            other.capabilities.require(self._others[name].config.features)
        state = state or others[Role.LOG_PROB].replace(jobs=JobHandles(), address={})
        gained = self.config.requires & {Feature.REFERENCE_TEMPERATURE} if Role.LOG_PROB in others else set()
        return ServerState(
            jobs=JobHandles.of(state.jobs.by_name | self._route_to(others)),
            capabilities=state.capabilities.replace(features=state.capabilities.features | gained),
            address=state.address | {OTHER + name: other.model_dump_json() for name, other in others.items()},
            model_capabilities={name: others[name].capabilities for name in self.config.models},
        )

    def _route_to(self, others: dict[str, ServerState]) -> dict[str, str]:
        """Returns the id of each one's only job."""
        ids = {name: next(iter(other.jobs.by_name.values())) for name, other in others.items()}
        self._routes = {job_id: self._others[name] for name, job_id in ids.items()}
        return ids

    async def _create(
        self, rest: RestClient, config: ArcticRLClientConfig, offer: dict[str, Any], model: ModelFacts | None
    ) -> ServerState:
        self._ownership = Ownership(rest, extended=model is None)
        job = await self._ownership.create(job_spec.job_body(config, model))
        description = await job.until_running()
        jobs = _handles(description, config.roles)

        address = {"url": rest.endpoint.url, "token_source": rest.endpoint.token_source, "job": job.id}
        from_checkpoint = "checkpoint_id" in config.cortex.source
        if model is None:
            address["server_losses"] = " ".join(offer["arctic_losses"])
            self._dialect = NativeDialect(job, jobs, config, offer["arctic_losses"])
        else:
            loads_optimizer = config.cortex.training_config.get("load_optimizer_states") is not False
            quirks = ServiceQuirks(num_ranks=max(1, config.training_gpus), loads_optimizer=loads_optimizer)
            self._dialect = cortex = CortexDialect(job, jobs, config, model.limits, quirks)
            cortex.global_step = cortex.weight_version = None if from_checkpoint else 0
            cortex.shared = False
        if from_checkpoint and jobs.training and jobs.sampling:
            await self._dialect.deliver(jobs.training, SyncWeights())
        if model is None:
            capabilities = Capabilities.parse(description["arctic_capabilities"])
        else:
            report_activity("Checking the job's maths", is_startup=True)
            capabilities = cortex.capabilities = model.limits.replace(
                features=await probes.Probes(cortex, model.architecture).run()
            )
            address["quirks"] = cortex.quirks.model_dump_json()
        self._keeping_alive = asyncio.create_task(self._keep_alive(self._dialect))
        return ServerState(jobs=jobs, capabilities=capabilities, address=address)

    async def _keep_alive(self, dialect: Dialect) -> None:
        while True:
            await asyncio.sleep(self.config.cortex.idle_timeout_s / KEEP_ALIVES_PER_IDLE_TIMEOUT)
            try:
                async with asyncio.timeout(self.config.cortex.idle_timeout_s):
                    await dialect.keep_alive()
            except (ArcticError, TimeoutError) as error:
                logger.warning("Could not tell the service that job %s is in use: %s", dialect.job.id, error)

    async def attach(self, state: ServerState) -> None:
        address = state.address
        others = {}
        for name, config in self._other_configs(has_reference_job=True).items():
            if OTHER + name in address:
                others[name] = ServerState.parse(parse_json(address[OTHER + name]))
                self._others[name] = HttpTransport(config)
                await self._others[name].attach(others[name])
        if self._route_to(others) and "url" not in address:
            return
        if "url" not in address:
            raise ConfigError("These jobs are not on a server. Attach with their owner's reconnect_config().")
        self._rest = RestClient(Endpoint(address["url"], address["token_source"]))
        job = RemoteJob(self._rest, address["job"], extended="quirks" not in address)
        await job.describe()
        if job.extended:
            self._dialect = NativeDialect(job, state.jobs, self.config, address["server_losses"].split())
        else:
            quirks = ServiceQuirks.parse(parse_json(address["quirks"]))
            self._dialect = CortexDialect(job, state.jobs, self.config, state.capabilities, quirks)

    async def allow_attach(self) -> None:
        if isinstance(self._dialect, CortexDialect):
            self._dialect.shared = True
        for other in self._others.values():
            await other.allow_attach()

    async def send(self, request: Request) -> Any:
        if request.job_id in self._routes:
            return await self._routes[request.job_id].send(request)
        assert self._dialect is not None
        return await self._dialect.send(request)

    async def stalled_s(self, job_id: str) -> float:
        if job_id in self._routes:
            return await self._routes[job_id].stalled_s(job_id)
        assert self._dialect is not None
        return await self._dialect.stalled_s()

    async def close(self) -> None:
        if self._keeping_alive is not None:
            self._keeping_alive.cancel()
        async with AsyncExitStack() as closing:  # in reverse, and each even if another fails
            if self._rest is not None:
                closing.push_async_callback(self._rest.close)
            if self._ownership is not None:
                closing.push_async_callback(self._ownership.release)
            for other in self._others.values():
                closing.push_async_callback(other.close)
