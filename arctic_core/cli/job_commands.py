"""The commands that ask Cortex, or our server, about its jobs."""

import argparse
import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.errors import BackendError, ConfigError
from arctic_core.folders import new_folder
from arctic_core.plugins import Command
from arctic_core.terminal import as_text, print_json, print_table
from arctic_core.transports.http.connection.endpoint import find_endpoint
from arctic_core.transports.http.connection.rest import RefusedError, RestClient
from arctic_core.transports.http.job.remote_checkpoints import download
from arctic_core.transports.http.job.remote_job import JOB_ENDED, state_of

FOLLOW_INTERVAL_S = 1.0
CONNECTION_KEYS = ("host", "database", "schema", "connection", "hardware")

Action = Callable[[RestClient, argparse.Namespace], Awaitable[None]]


def _action(parser: argparse.ArgumentParser, action: Action, *positionals: str) -> argparse.ArgumentParser:
    for name in positionals:
        parser.add_argument(name)
    where = parser.add_argument_group(
        "where (default: the CORTEX_* variables, then Snowflake's default connection)"
    )
    where.add_argument("--url", help="of your own server")
    for key in CONNECTION_KEYS:
        where.add_argument(f"--{key}")
    parser.add_argument("--json", action="store_true", help="for scripts")
    parser.set_defaults(action=action)
    return parser


def _run(options: argparse.Namespace) -> int:
    cortex = {key: getattr(options, key) for key in CONNECTION_KEYS} | {"base_url": options.url}
    try:
        endpoint = find_endpoint(ArcticRLClientConfig(model_name="-", backend="cortex", cortex=cortex))
    except ConfigError as error:
        raise ConfigError(f"{error} Here, --host, --database and --url do the same.") from None

    async def connected() -> None:
        rest = RestClient(endpoint)
        try:
            await options.action(rest, options)
        finally:
            await rest.close()

    asyncio.run(connected())
    return 0


def _path(options: argparse.Namespace) -> str:
    names = [options.job, *([options.checkpoint] if "checkpoint" in options else [])]
    if any(not name.strip(".") for name in names):  # which would name another route
        raise ConfigError("Give an id that `jobs list` or `checkpoints list` shows.")
    return "/" + "/checkpoints/".join(quote(name, safe="") for name in names)


def _show(options: argparse.Namespace, value: Any, rows: list[dict[str, Any]], if_empty: str = "") -> None:
    if options.json:
        print_json(value)
    else:
        print_table(rows, if_empty)


def _gpus(sub_job: dict[str, Any]) -> int:
    config = sub_job.get("training_config") or sub_job.get("inference_config") or {}
    return int(float(config.get("n_gpus", 0)))


def _job_row(job: dict[str, Any]) -> dict[str, Any]:
    sub_jobs = job.get("sub_jobs") or ()
    return {
        "job": job.get("job_id"),
        "status": state_of(job),
        "created": job.get("created_at", ""),
        "gpus": sum(map(_gpus, sub_jobs)),
        "model": ", ".join(dict.fromkeys(str(each.get("model_name")) for each in sub_jobs)),
        "reason": job.get("reason_details") or job.get("reason", ""),
    }


async def _list_jobs(rest: RestClient, options: argparse.Namespace) -> None:
    jobs = (await rest.call("GET", "")).get("jobs") or []
    jobs = [job for job in jobs if options.status in (None, state_of(job))]
    _show(options, jobs, list(map(_job_row, jobs)), "There are no such jobs.")


async def _show_job(rest: RestClient, options: argparse.Namespace) -> None:
    job = await rest.call("GET", _path(options))
    job.pop("snowflake_request_id", None)
    _show(options, job, [_job_row(job)])
    if not options.json:
        print()
        rows = [
            {
                "sub-job": each.get("sub_job_id"),
                "type": each.get("job_type"),
                "status": state_of(each),
                "gpus": _gpus(each),
            }
            for each in job.get("sub_jobs") or ()
        ]
        print_table(rows, "It has no sub-jobs.")


async def _cancel_job(rest: RestClient, options: argparse.Namespace) -> None:
    await rest.call("POST", f"{_path(options)}:cancel")
    job = await rest.call("GET", _path(options))
    _show(options, {"job_id": options.job, "status": state_of(job)}, [_job_row(job)])


def _logged_sub_job(job: dict[str, Any], wanted: str | None) -> str:
    """By its id or the end of it, such as `sampling:1`, or by its type. The trainer's is the default."""
    ids = [str(each.get("sub_job_id")) for each in job.get("sub_jobs") or ()]
    for ending in (wanted, f"{wanted}:0") if wanted else ("training:0", "0"):
        if found := [each for each in ids if f":{each}".endswith(f":{ending}")]:
            return found[0]
    raise ConfigError(f"The job has no sub-job {wanted!r}. It has {', '.join(map(as_text, ids))}.")


async def _logs(rest: RestClient, options: argparse.Namespace) -> None:
    async def has_ended() -> bool:
        return state_of(await rest.call("GET", _path(options))) in JOB_ENDED

    sub_job_id = _logged_sub_job(await rest.call("GET", _path(options)), options.sub_job)
    cursor: str | None = None
    is_last_round, has_read = not options.follow, False
    while True:
        payload = {"cursor": cursor} if cursor else {}
        body = {"operation_type": "tail-logs", "sub_job_id": sub_job_id, "payload": payload}
        try:
            page = await rest.call("POST", f"{_path(options)}/operation", body=body)
        except RefusedError as error:
            if error.status not in (404, 409, 410) or not await has_ended():
                raise
            if has_read:
                return
            raise BackendError(
                f"Job {options.job} has ended, and the service no longer shows its log. Get the saved one "
                f"with `cortex-training download-log {options.job} --log-type stdout`."
            ) from error
        for entry in page.get("entries") or ():
            print(json.dumps(entry) if options.json else as_text(entry.get("_raw", entry)), flush=True)
        earlier, cursor, has_read = cursor, page.get("next_cursor") or cursor, True
        if page.get("eof") or cursor == earlier:
            if is_last_round:
                return
            is_last_round = await has_ended()
            await asyncio.sleep(0 if is_last_round else FOLLOW_INTERVAL_S)


async def _list_checkpoints(rest: RestClient, options: argparse.Namespace) -> None:
    found = (await rest.call("GET", f"{_path(options)}/checkpoints")).get("checkpoints") or []
    rows = [
        {
            "checkpoint": each.get("checkpoint_id"),
            "step": int(float(each.get("global_steps", 0))),
            "type": each.get("checkpoint_type", ""),
            "created": each.get("created_at", ""),
        }
        for each in found
    ]
    _show(options, found, rows, "The job has no checkpoints.")


async def _download(rest: RestClient, options: argparse.Namespace) -> None:
    with new_folder(options.folder) as draft:
        await download(rest, _path(options), draft)
        files = [
            {"file": str(each.relative_to(draft)), "bytes": each.stat().st_size}
            for each in sorted(draft.rglob("*"))
            if each.is_file()
        ]
    _show(options, files, files, "The checkpoint has no files.")


async def _delete(rest: RestClient, options: argparse.Namespace) -> None:
    await rest.call("DELETE", _path(options))
    _show(options, {"deleted": options.checkpoint}, [{"deleted": options.checkpoint}])


async def _capacity(rest: RestClient, options: argparse.Namespace) -> None:
    hardware = {"hardware": options.hardware.upper()} if options.hardware else None
    reply = await rest.call("GET", "/capacity", params=hardware)
    # The service leaves zeros out, and gives -1 for no limit.
    counts = {
        name: int(float(reply.get(f"{name}_gpus", 0)))
        for name in ("max_total", "reserved", "in_use", "pending", "available")
    }
    row = {name.replace("_", " "): "no limit" if count < 0 else count for name, count in counts.items()}
    _show(options, {f"{name}_gpus": count for name, count in counts.items()}, [row])


def _jobs_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    listing = _action(actions.add_parser("list", help="all jobs"), _list_jobs)
    listing.add_argument("--status", type=str.lower, help="only those, such as running")
    _action(actions.add_parser("show", help="one job and its sub-jobs"), _show_job, "job")
    _action(actions.add_parser("cancel", help="end a job; its checkpoints stay"), _cancel_job, "job")


def _logs_arguments(parser: argparse.ArgumentParser) -> None:
    _action(parser, _logs, "job")
    parser.add_argument("-f", "--follow", action="store_true", help="until the job ends")
    parser.add_argument("--sub-job", help="such as sampling, or an id from `jobs show` (default: training)")


def _checkpoints_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    _action(actions.add_parser("list", help="a job's checkpoints"), _list_checkpoints, "job")
    _action(
        actions.add_parser("download", help="into a new folder"), _download, "job", "checkpoint", "folder"
    )
    _action(
        actions.add_parser("delete", help="delete one, which cannot be undone"), _delete, "job", "checkpoint"
    )


COMMANDS = [
    Command("jobs", "list, show or cancel jobs", _jobs_arguments, _run),
    Command("logs", "print a job's log", _logs_arguments, _run),
    Command("checkpoints", "list, download or delete a job's checkpoints", _checkpoints_arguments, _run),
    Command(
        "capacity", "show the GPUs in use and available", lambda parser: _action(parser, _capacity), _run
    ),
]
