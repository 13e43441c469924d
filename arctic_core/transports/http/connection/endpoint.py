"""Works out where the service is and where its token is kept, from config, variables or a profile."""

import os
import re
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.errors import ConfigError
from arctic_core.transports.http.connection import profiles
from arctic_core.transports.http.connection.session import Session, find_session, session_source
from arctic_core.wire.cortex import SERVER_TOKEN_VARIABLE, is_loopback

VARIABLE_PREFIXES = ("CORTEX_", "CORTEX_TRAINING_", "ARCTIC_CORTEX_", "SNOWFLAKE_")
DEFAULT_DATABASE = "CORTEX_TRAINING_DB"
DEFAULT_ENDPOINT = "cortex-training"


@dataclass(frozen=True)
class Endpoint:
    url: str
    """Up to and including the endpoint's name."""
    token_source: str
    """`env:NAME`, `session:...`, or empty. It holds no secret, and serves in any process."""

    @property
    def is_local(self) -> bool:
        return is_loopback(urlsplit(self.url).hostname or "")

    def _source(self, kind: str) -> str | None:
        if not self.token_source.startswith(f"{kind}:"):
            return None
        if not self.url.startswith("https:") and not self.is_local:
            raise ConfigError(
                f"A token would go unencrypted to {urlsplit(self.url).netloc}. Use an https address."
            )
        return self.token_source.removeprefix(f"{kind}:")

    def token(self) -> str | None:
        if not (name := self._source("env")):
            return None
        if not re.fullmatch(r"[!-~]+", token := os.environ.get(name, "").strip()):
            raise ConfigError(
                f"The environment variable {name} must hold the access token, and is empty or has spaces "
                "or odd characters."
            )
        return token

    def session(self) -> Session | None:
        source = self._source("session")
        return find_session(self.url.rpartition("/api/v2/databases/")[0], source) if source else None


def _variable(name: str) -> str | None:
    values = (os.environ.get(prefix + name.upper(), "").strip() for prefix in VARIABLE_PREFIXES)
    return next(filter(None, values), None)


def _prefix(base: str, database: str, schema: str, endpoint: str) -> str:
    database, schema, endpoint = (quote(part, safe="") for part in (database, schema, endpoint))
    return f"{base}/api/v2/databases/{database}/schemas/{schema}/{endpoint}"


def find_endpoint(config: ArcticRLClientConfig) -> Endpoint:
    """Signs in nowhere. It imports the Snowflake Connector if it must read a profile."""
    own_token = f"env:{SERVER_TOKEN_VARIABLE}" if os.environ.get(SERVER_TOKEN_VARIABLE) else ""
    if config.backend == "onprem":
        return Endpoint(_prefix(config.url or "", "LOCAL", "PUBLIC", DEFAULT_ENDPOINT), own_token)

    given = config.cortex
    if not (given.base_url or given.host or given.connection):
        found = {key: _variable(key) for key in ("base_url", "host", "connection")}
        found = found if any(found.values()) else {"connection": profiles.default_profile_name()}
        given = given.replace(**found)
    profile = profiles.read_profile(given.connection) if given.connection else {}
    database, schema, endpoint = (
        getattr(given, key) or _variable(key) or profile.get(key)
        for key in ("database", "schema", "endpoint")
    )
    endpoint = endpoint or DEFAULT_ENDPOINT
    if given.base_url:
        # Some other server: it gets Snowflake's token only if the config itself says so.
        source = f"env:{given.pat_env_var}" if given.pat_env_var else own_token
        return Endpoint(_prefix(given.base_url, database or "LOCAL", schema or "PUBLIC", endpoint), source)

    origin = profiles.https_origin(given.host) if given.host else profiles.profile_origin(profile)
    if not origin:
        raise ConfigError(
            "The cortex backend needs a host. Set it under cortex, in CORTEX_HOST, or in a Snowflake "
            f"connection, which needs {profiles.EXTRA}; or set cortex.base_url to your own server."
        )
    if variable := given.pat_env_var or _variable("pat_env_var"):
        source = f"env:{given.replace(pat_env_var=variable).pat_env_var}"
    elif given.connection:
        source = f"session:{session_source(origin, given.connection, profile)}"
    else:
        names = [f"{prefix}PAT" for prefix in VARIABLE_PREFIXES]
        source = f"env:{next((name for name in names if os.environ.get(name)), names[0])}"
    return Endpoint(_prefix(origin, database or DEFAULT_DATABASE, schema or "PUBLIC", endpoint), source)
