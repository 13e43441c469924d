"""`arctic-rl serve`: runs our engine behind Cortex Training's REST API."""

import argparse
import importlib.util
import json
import os
from pathlib import Path

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.errors import ConfigError
from arctic_core.plugins import find_sampler
from arctic_core.server.serving import MIN_TOKEN_LENGTH, run_server
from arctic_core.wire.cortex import SERVER_TOKEN_VARIABLE, is_loopback


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help=f"any but loopback needs {SERVER_TOKEN_VARIABLE}")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument(
        "--cortex-only", action="store_true", help="no extensions, and the service's own limits"
    )
    parser.add_argument("--data-dir", type=Path, default=Path("arctic-server"), help="default: %(default)s")
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        help="allow this hub id or folder; repeatable (default: any hub id)",
    )
    parser.add_argument("--max-jobs", type=int, default=4, help="default: %(default)s")
    parser.add_argument(
        "--sampler", default="auto", help="or vllm, arctic, or a plugin's (default: %(default)s)"
    )
    parser.add_argument(
        "--sampler-options", type=json.loads, default={}, metavar="JSON", help="that sampler's defaults"
    )
    parser.add_argument(
        "--tls-cert", help="a PEM certificate; clients send tokens off loopback over https only"
    )
    parser.add_argument("--tls-key", help="its private key, if that is a separate file")


def serve(options: argparse.Namespace) -> int:
    token = os.environ.get(SERVER_TOKEN_VARIABLE, "").strip() or None
    if not is_loopback(options.host) and len(token or "") < MIN_TOKEN_LENGTH:
        raise ConfigError(
            f"Others could reach --host {options.host!r}. Set {SERVER_TOKEN_VARIABLE} to a secret of at "
            f"least {MIN_TOKEN_LENGTH} characters, here and for each client."
        )
    if missing := [
        name for name in ("starlette", "uvicorn", "torch") if importlib.util.find_spec(name) is None
    ]:
        raise ConfigError(f"The server needs {', '.join(missing)}. Install arctic-plugins[server].")
    sampling = {"sampler": find_sampler(options.sampler).name, "sampler_options": options.sampler_options}
    ArcticRLClientConfig(model_name="any", **sampling)  # refuses now what every job would be refused for
    from arctic_core.server.app import create_app
    from arctic_core.server.options import ServerOptions

    settings = ServerOptions(
        options.data_dir, options.cortex_only, tuple(options.model), options.max_jobs, token, **sampling
    )
    return run_server(
        create_app(settings), options.host, options.port, tls_cert=options.tls_cert, tls_key=options.tls_key
    )
