"""Creates, guards and releases a job on Cortex Training or on `arctic-rl serve`."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Capabilities, Feature, JobHandles, Role, ServerState, require_features
from arctic_core.api.transport import Op, Request, Transport
from arctic_core.errors import ArcticError, BackendError, ConfigError
from arctic_core.run_events import report_activity
from arctic_core.transports.http.connection.endpoint import Endpoint, find_endpoint
from arctic_core.transports.http.connection.rest import RefusedError, RestClient
from arctic_core.transports.http.cortex import probes
from arctic_core.transports.http.cortex.dialect import CortexDialect, ServiceQuirks
from arctic_core.transports.http.dialect import Dialect, NativeDialect
from arctic_core.transports.http.job import job_spec
from arctic_core.transports.http.job.job_spec import ModelFacts
from arctic_core.transports.http.job.ownership import Ownership
from arctic_core.transports.http.job.remote_job import RemoteJob
from arctic_core.wire.frames import parse_json
from arctic_core.wire.native import EXTENSIONS

logger = logging.getLogger(__name__)

KEEP_ALIVES_PER_IDLE_TIMEOUT = 4
MODELS_PATH = "/api/v2/cortex-training/models"


def _handles(job: dict[str, Any], roles: list[Role]) -> JobHandles:
    """Sub-jobs are numbered by type in the order of creation, so a second sampler is the reference."""
    ids = sorted(str(sub_job["sub_job_id"]) for sub_job in job.get("sub_jobs", ()))
    others = [each for kind in (":sampling:", ":log_prob:") for each in ids if kind in each]
    ordered = others + [each for each in ids if ":training:" in each]
    if len(ordered) != len(roles):
        raise BackendError(f"The service lists the sub-jobs {ids} for the roles {', '.join(roles)}.")
    return JobHandles(**dict(zip(roles, ordered, strict=True)))


class HttpTransport(Transport):
    ops = frozenset(Op)

    def __init__(self, config: ArcticRLClientConfig) -> None:
        if config.backend_options or config.trust_remote_code or config.cpu_threads:
            raise ConfigError(
                "A server takes no backend_options, cpu_threads or trust_remote_code. Leave them unset."
            )
        if config.sampler != "arctic":
            raise ConfigError(f"A server has its own sampler. Leave sampler={config.sampler!r} out.")
        if config.lora and config.lora.adapter_path:
            raise ConfigError("A server cannot read lora.adapter_path. Merge that adapter into the model.")
        super().__init__(config)
        self._rest: RestClient | None = None
        self._dialect: Dialect | None = None
        self._ownership: Ownership | None = None
        self._reference: HttpTransport | None = None
        self._reference_id: str | None = None
        self._keeping_alive: asyncio.Task[None] | None = None

    async def _survey(self) -> tuple[RestClient, dict[str, Any], ModelFacts | None]:
        """The service's offer and, unless it is our own server, what the model is like."""
        config = self.config
        rest = self._rest = RestClient(await asyncio.to_thread(find_endpoint, config))
        hardware = {"hardware": config.cortex.hardware} if config.cortex.hardware else None
        offer = await rest.call("GET", "/capacity", params=hardware)
        if set(EXTENSIONS) <= set(offer.get("arctic_extensions", ())):
            return rest, offer, None
        job_spec.refuse_engine_settings(config)
        with_reference_job = {Feature.REFERENCE_TEMPERATURE} if config.log_prob_gpus else set()
        require_features(config.features, set(Feature) - probes.NEVER | with_reference_job)
        if 0 < (most := float(offer.get("max_total_gpus", -1))) < self._num_gpus:
            raise ConfigError(
                f"The job needs {self._num_gpus} GPUs, and the account may use {most:g}. Ask for fewer."
            )
        with suppress(RefusedError):  # an older service has no list, and refuses an unknown model later
            listed = (await rest.call("GET", MODELS_PATH)).get("models") or ()
            job_spec.check_listed(config.model_name, [rest.clean(each.get("name")) for each in listed])
        return rest, offer, await asyncio.to_thread(ModelFacts.read, config)

    def _job_configs(
        self, model: ModelFacts | None
    ) -> tuple[ArcticRLClientConfig | None, ArcticRLClientConfig | None]:
        """Those of our own job and of the reference's, each checked before either job is created."""
        own: ArcticRLClientConfig | None = self.config
        if reference := job_spec.reference_job_config(self.config) if model else None:
            own = self.config.replace(log_prob_gpus=0) if self.config.roles != [Role.LOG_PROB] else None
        for config in filter(None, (own, reference)):
            job_spec.job_body(config, model)
        return own, reference

    @property
    def _num_gpus(self) -> int:
        return sum(map(self.config.num_workers, Role))

    async def preflight(self) -> str:
        try:
            rest, offer, model = await self._survey()
        finally:
            await self.close()
        self._job_configs(model)
        kind = "an arctic-rl server" if model is None else "the Cortex API"
        access = "takes the token" if rest.endpoint.token_source else "answers"
        free = f"; {float(offer['available_gpus']):g} GPUs are free" if "available_gpus" in offer else ""
        where = urlsplit(rest.endpoint.url).netloc
        return f"{kind} at {where} {access}; the job needs {self._num_gpus} GPUs{free}"

    async def create_jobs(self) -> ServerState:
        rest, offer, model = await self._survey()
        own, reference = self._job_configs(model)
        if reference is None:
            return await self._create(rest, self.config, offer, model)
        self._reference = HttpTransport(reference)
        try:
            async with asyncio.TaskGroup() as starting:
                started = starting.create_task(self._reference.create_jobs())
                state = await self._create(rest, own, offer, model) if own else None
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        scorer = started.result()
        scorer.capabilities.require(reference.requires)
        self._reference_id = scorer.jobs.training
        state = state or ServerState(jobs=JobHandles(), capabilities=scorer.capabilities, address={})
        features = state.capabilities.features | (self.config.requires & {Feature.REFERENCE_TEMPERATURE})
        return ServerState(
            jobs=state.jobs.replace(log_prob=self._reference_id),
            capabilities=state.capabilities.replace(features=features),
            address=state.address | {"reference": scorer.model_dump_json()},
        )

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
            await self._dialect.send(Request(Op.SYNC_WEIGHTS, jobs.training))
        if model is None:
            capabilities = Capabilities.parse(description["arctic_capabilities"])
        else:
            report_activity("Checking the job's maths", is_startup=True)
            capabilities = cortex.capabilities = model.limits.replace(
                features=await probes.Probes(cortex).run()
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
        if "reference" in address:
            self._reference = HttpTransport(job_spec.reference_job_config(self.config) or self.config)
            self._reference_id = state.jobs.log_prob
            await self._reference.attach(ServerState.parse(parse_json(address["reference"])))
            if not (state.jobs.training or state.jobs.sampling):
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

    async def send(self, request: Request) -> Any:
        if self._reference is not None and request.job_id == self._reference_id:
            return await self._reference.send(request)
        assert self._dialect is not None
        return await self._dialect.send(request)

    async def close(self) -> None:
        if self._keeping_alive is not None:
            self._keeping_alive.cancel()
        async with AsyncExitStack() as closing:  # in reverse, and each even if another fails
            if self._rest is not None:
                closing.push_async_callback(self._rest.close)
            if self._ownership is not None:
                closing.push_async_callback(self._ownership.release)
            if self._reference is not None:
                closing.push_async_callback(self._reference.close)
