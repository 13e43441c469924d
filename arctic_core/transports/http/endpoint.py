"""Works out where the service is and where its token is kept, from config, variables or a profile."""

import ipaddress
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from arctic_core.config import ArcticRLClientConfig, CortexConfig
from arctic_core.errors import ConfigError, suggest

SERVER_TOKEN_VARIABLE = "ARCTIC_RL_TOKEN"
VARIABLE_PREFIXES = ("CORTEX_", "CORTEX_TRAINING_", "SNOWFLAKE_")
DEFAULT_ENDPOINT = "cortex-training"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Endpoint:
    url: str
    """Up to and including the endpoint's name."""
    token_source: str
    """`env:NAME`, `profile:NAME`, or empty. The token itself is read only when a connection is made."""

    @property
    def is_local(self) -> bool:
        return is_loopback(urlsplit(self.url).hostname or "")

    def token(self) -> str | None:
        kind, _, name = self.token_source.partition(":")
        if not kind:
            return None
        if not self.url.startswith("https:") and not self.is_local:
            raise ConfigError(
                f"A token would go unencrypted to {urlsplit(self.url).netloc}. Use an https address."
            )
        token = (os.environ.get(name, "") if kind == "env" else _profile_token(name)).strip()
        if not re.fullmatch(r"[!-~]+", token):
            where = f"The environment variable {name}" if kind == "env" else f"The connection {name!r}"
            raise ConfigError(
                f"{where} must hold the access token, and is empty or has spaces or odd characters."
            )
        return token


def _variable(name: str) -> str | None:
    values = (os.environ.get(prefix + name.upper(), "").strip() for prefix in VARIABLE_PREFIXES)
    return next(filter(None, values), None)


def _snowflake_file(name: str) -> tuple[Path, dict[str, Any]]:
    file = Path(os.environ.get("SNOWFLAKE_HOME") or "~/.snowflake").expanduser() / name
    try:
        return file, tomllib.loads(file.read_text(encoding="utf-8-sig")) if file.exists() else {}
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        reason = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)
    raise ConfigError(f"Cannot read {file}: {reason}.")  # out here, so that the file's text is not attached


def _profiles() -> dict[str, dict[str, Any]]:
    tables = _snowflake_file("connections.toml")[1] or _snowflake_file("config.toml")[1].get(
        "connections", {}
    )
    return {
        name: {key.lower(): value for key, value in table.items()}
        for name, table in tables.items()
        if isinstance(table, dict)
    }


def _profile(name: str) -> dict[str, Any]:
    profiles = _profiles()
    if name not in profiles:
        file = _snowflake_file("connections.toml")[0]
        raise ConfigError(f"{file} has no connection {name!r}. {suggest(name, profiles) if profiles else ''}")
    return profiles[name]


def _profile_token(name: str) -> str:
    profile = _profile(name)
    if str(profile.get("authenticator", "")).lower() != "programmatic_access_token":
        raise ConfigError(
            f'The connection {name!r} needs authenticator = "programmatic_access_token" and a token.'
        )
    if "token_file_path" not in profile:
        return str(profile.get("token") or profile.get("password") or "")
    try:
        return Path(profile["token_file_path"]).expanduser().read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ConfigError(f"Cannot read the token_file_path of the connection {name!r}: {error}.") from None


def _default_profile_name() -> str | None:
    named = os.environ.get("SNOWFLAKE_DEFAULT_CONNECTION_NAME")
    named = named or _snowflake_file("config.toml")[1].get("default_connection_name")
    return named or ("default" if "default" in _profiles() else None)


def _https(host: str) -> str:
    host = host.strip().lower().removeprefix("https://").rstrip("/")
    if not re.fullmatch(r"[\w.-]+(:\d+)?", host, re.ASCII):
        raise ConfigError("The Cortex host must look like myorg-myaccount.snowflakecomputing.com.")
    label, dot, rest = host.partition(".")
    # Account names may have underscores; their certificates cover only the spelling with hyphens.
    return f"https://{label.replace('_', '-') if '.snowflakecomputing.' in host else label}{dot}{rest}"


def _prefix(base: str, database: str, schema: str, endpoint: str) -> str:
    database, schema, endpoint = (quote(part, safe="") for part in (database, schema, endpoint))
    return f"{base}/api/v2/databases/{database}/schemas/{schema}/{endpoint}"


def find_endpoint(config: ArcticRLClientConfig) -> Endpoint:
    own_token = f"env:{SERVER_TOKEN_VARIABLE}" if os.environ.get(SERVER_TOKEN_VARIABLE) else ""
    if config.backend == "onprem":
        return Endpoint(_prefix(config.url or "", "LOCAL", "PUBLIC", DEFAULT_ENDPOINT), own_token)

    given = config.cortex
    if not (given.base_url or given.host or given.connection):
        found = {key: _variable(key) for key in ("base_url", "host", "connection")}
        given = given.replace(**found if any(found.values()) else {"connection": _default_profile_name()})
    profile = _profile(given.connection) if given.connection else {}
    database, schema, endpoint = (
        getattr(given, key) or _variable(key) or profile.get(key)
        for key in ("database", "schema", "endpoint")
    )
    endpoint = endpoint or DEFAULT_ENDPOINT
    if given.base_url:
        # Some other server: it gets Snowflake's token only if the config itself says so.
        source = f"env:{given.pat_env_var}" if given.pat_env_var else own_token
        return Endpoint(_prefix(given.base_url, database or "LOCAL", schema or "PUBLIC", endpoint), source)

    account = profile.get("account")
    host = given.host or profile.get("host") or (account and f"{account}.snowflakecomputing.com")
    if not (host and database):
        raise ConfigError(
            f"The cortex backend needs a {'database' if host else 'host'}. Set it under cortex, in a "
            "CORTEX_* "
            "variable or in a Snowflake connection; or set cortex.base_url to your own server."
        )
    return Endpoint(_prefix(_https(host), database, schema or "PUBLIC", endpoint), _token_source(given))


def _token_source(given: CortexConfig) -> str:
    if variable := given.pat_env_var or _variable("pat_env_var"):
        return f"env:{given.replace(pat_env_var=variable).pat_env_var}"
    if given.connection:
        return f"profile:{given.connection}"
    names = [f"{prefix}PAT" for prefix in VARIABLE_PREFIXES]
    return f"env:{next((name for name in names if os.environ.get(name)), names[0])}"
