"""Opens a session with the Snowflake Connector, which knows every way to sign in."""

import importlib
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from arctic_core.errors import ConfigError
from arctic_core.transports.http.connection.profiles import (
    Profile,
    profile_host,
    profile_origin,
    read_profile,
)

CERTIFICATE_REMEDY = (
    "If a company proxy or your own server signs with its own certificate, "
    "name that PEM file in REQUESTS_CA_BUNDLE or SSL_CERT_FILE"
)
SECRET_KEY_ENDINGS = ("password", "passcode", "passphrase", "pwd", "secret", "token", "private_key")
REFUSALS = ("DatabaseError", "ForbiddenError", "ProgrammingError", "ReauthenticationRequest")


class UnreachableError(ConfigError):
    """Signing in failed for a transient reason."""


def _arguments(profile: Profile, origin: str, connector_version: int, bundle: str | None) -> dict[str, Any]:
    parts = urlsplit(origin)
    host = (profile_host(profile) or "").partition(":")[0] if profile_origin(profile) == origin else None
    arguments = {"account": (parts.hostname or "").partition(".")[0]} | profile
    arguments |= {
        "protocol": parts.scheme,
        "host": host or parts.hostname,
        "port": parts.port or (443 if parts.scheme == "https" else 80),
        # Without heartbeats a session ends after some hours, and signing in again may need a person.
        "client_session_keep_alive": True,
        # No logging out at exit: the watchdog may still have a job to cancel.
        "server_session_keep_alive": True,
        "session_parameters": profile.get("session_parameters", {}) | {"CLIENT_TELEMETRY_ENABLED": False},
    }
    if file := arguments.pop("token_file_path", None):  # the Connector would keep its final line break
        arguments["token"] = Path(file).expanduser().read_text(encoding="utf-8-sig").strip()
    if file := arguments.get("private_key_file"):
        arguments["private_key_file"] = os.path.expanduser(file)

    # The Connector would ask the clouds' metadata addresses where it runs.
    if connector_version < 5:
        _skip_platform_detection()
        arguments.setdefault("network_timeout", 60)  # or a heartbeat is retried for ever
        arguments |= {"platform_detection_timeout_seconds": 0.0, "log_imported_packages_in_telemetry": False}
        return arguments
    os.environ["SNOWFLAKE_DISABLE_PLATFORM_DETECTION"] = "true"  # version 5 has no argument for it
    if bundle:
        arguments.setdefault("custom_root_store_path", bundle)
    # It warns if these are unset.
    return arguments | {"auto_cleanup": False, "enable_server_session_keep_alive_auto_detection": False}


@cache
def _skip_platform_detection() -> None:
    """With a timeout of 0, version 4 asks nobody, but would still report what it finds in the variables."""
    auth: Any = importlib.import_module("snowflake.connector.auth._auth")
    detect = auth.detect_platforms
    auth.detect_platforms = lambda **given: (
        ["disabled"] if given["platform_detection_timeout_seconds"] == 0 else detect(**given)
    )


def _connection_trusting(bundle: str) -> Any:
    """Version 4 ignores SSL_CERT_FILE, and takes neither a bundle nor an HTTP config as an argument."""
    from snowflake.connector import SnowflakeConnection
    from snowflake.connector.session_manager import HttpConfig, ProxySupportAdapter

    class Adapter(ProxySupportAdapter):
        def send(self, *arguments: Any, **options: Any) -> Any:
            return super().send(*arguments, **options | {"verify": bundle})  # type: ignore[no-untyped-call]

    class Connection(SnowflakeConnection):
        def __setattr__(self, name: str, value: Any) -> None:
            if isinstance(value, HttpConfig):
                value = value.copy_with(adapter_factory=Adapter)
            super().__setattr__(name, value)

    return Connection


def _is_transient(error: Exception) -> bool:
    """Whether the network or a busy service is at fault, and not the profile."""
    from snowflake.connector.errors import Error

    if type(error).__name__ in REFUSALS:
        return "HTTP request failed" in str(error)  # version 5 has one class for both
    return isinstance(error, Error | ConnectionError | TimeoutError) or hasattr(error, "request")


def sign_in(name: str, origin: str, resume: Mapping[str, str] | None = None) -> Any:
    """The Connector's connection for that profile. With `resume`, it takes over those tokens' session."""
    arguments = read_profile(name)
    import snowflake.connector

    try:
        version = int(snowflake.connector.__version__.partition(".")[0])
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE")
        arguments = _arguments(arguments, origin, version, bundle) | dict(resume or {})
        connect = _connection_trusting(bundle) if bundle and version < 5 else snowflake.connector.connect
        connection: Any = connect(**arguments)
        connection.telemetry_enabled = False
        if connection.rest.token:
            return connection
        said, is_transient = "its authenticator opens no session. Use another", False
    except Exception as error:
        said = f"{type(error).__name__}: {error}"
        is_transient = _is_transient(error)
    # Out here, so that the Connector's error, which may quote a secret, is not attached.
    for key, value in arguments.items():
        if key.endswith(SECRET_KEY_ENDINGS) and isinstance(value, str) and value:
            said = said.replace(value, f"[{key}]")
    remedy = f" {CERTIFICATE_REMEDY}." if "certificate" in said.lower() else ""
    raise (UnreachableError if is_transient else ConfigError)(
        f"Cannot sign in with the Snowflake connection {name!r}: {said.rstrip('.')}.{remedy}"
    )
