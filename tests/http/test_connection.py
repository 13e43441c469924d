"""Where the service is, and where its token may and may not go."""

import json
import logging
import pickle
import socket
import traceback

import psutil
import pytest

from arctic_core import ArcticError, ArcticRLClientConfig, BackendError, CheckpointError, ConfigError
from arctic_core.transports.http import rest
from arctic_core.transports.http.endpoint import find_endpoint
from tests.servers import Reply, proxying

pytestmark = pytest.mark.usefixtures("quick_polls")

TOKEN = "eyJraWQ.s3cr3t-t0ken"
PROFILES = f"""
[default]
account = "My_Org-my_account"
authenticator = "PROGRAMMATIC_ACCESS_TOKEN"
token = "{TOKEN}"
database = "FROM_PROFILE"

[sso]
host = "sso.snowflakecomputing.com"
authenticator = "externalbrowser"
database = "DB"
"""


def endpoint(**cortex):
    return find_endpoint(ArcticRLClientConfig(model_name="m", backend="cortex", cortex=cortex))


def url(host, database, schema="PUBLIC"):
    return (
        f"https://{host}.snowflakecomputing.com/api/v2/databases/{database}/schemas/{schema}/cortex-training"
    )


@pytest.mark.parametrize(
    "text", [PROFILES, "\ufeff" + PROFILES.replace("\n", "\r\n").replace("token =", "TOKEN =")]
)
def test_config_beats_variables_which_beat_the_profile(text, tmp_path, monkeypatch):
    (tmp_path / "connections.toml").write_bytes(text.encode())
    monkeypatch.setenv("SNOWFLAKE_HOME", str(tmp_path))
    assert (endpoint().url, endpoint().token()) == (url("my-org-my-account", "FROM_PROFILE"), TOKEN)
    with pytest.raises(ConfigError, match="needs authenticator"):
        endpoint(connection="sso").token()
    with pytest.raises(ConfigError, match=r"no connection 'defalt'\. Did you mean 'default'"):
        endpoint(connection="defalt")

    monkeypatch.setenv("SNOWFLAKE_HOST", "https://env.snowflakecomputing.com/")
    monkeypatch.setenv("CORTEX_TRAINING_DATABASE", "FROM_ENV")
    with pytest.raises(ConfigError, match="CORTEX_PAT must hold"):  # the profile's token is for its own host
        endpoint().token()
    monkeypatch.setenv("SNOWFLAKE_PAT", " other\n")
    assert (endpoint().url, endpoint().token()) == (url("env", "FROM_ENV"), "other")
    assert endpoint(cortex_host="a.snowflakecomputing.com", schema="A/B?").url == url(
        "a", "FROM_ENV", "A%2FB%3F"
    )
    assert endpoint(base_url="http://127.0.0.1:9").token() is None


@pytest.mark.parametrize(
    ("cortex", "message"),
    [
        ({}, "needs a host"),
        ({"host": "a.example"}, "needs a database"),
        ({"host": f"user:{TOKEN}@a.example", "database": "D"}, "must look like"),
        ({"base_url": f"https://user:{TOKEN}@a.example"}, "no password"),
        ({"pat": TOKEN}, "Unknown key 'pat'"),
        ({"pat_env_var": TOKEN}, "not the token itself"),
        ({"host": "a", "cortex_host": "b"}, "Both host and cortex_host"),
        ({"hardware": "A100"}, "H200"),
        ({"base_url": "http://server.invalid", "pat_env_var": "MY_PAT"}, "unencrypted"),
    ],
)
def test_bad_settings_are_named_without_showing_the_token(cortex, message, monkeypatch):
    monkeypatch.setenv("MY_PAT", TOKEN)
    with pytest.raises(ConfigError, match=message) as caught:
        endpoint(**cortex).token()
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


@pytest.fixture
def with_token(monkeypatch, make_client):
    monkeypatch.setenv("MY_PAT", TOKEN)
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")  # loopback traffic must not go through it
    return lambda url, **cortex: make_client(
        backend="cortex", cortex={"base_url": url, "pat_env_var": "MY_PAT"} | cortex
    )


def test_the_token_goes_to_the_service_and_nowhere_else(cortex_server, with_token, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    with proxying(cortex_server.url) as proxy, with_token(proxy.url, hardware="b200") as client:
        client.export_hf(tmp_path / "export").result()
        config = client.reconnect_config()
        shown = [
            repr(config),
            config.model_dump_json(),
            str(pickle.dumps(config)),
            repr(vars(client._transport)),
        ]
        shown += [str(process.info["cmdline"]) for process in psutil.process_iter(["cmdline"])]
    assert not any(TOKEN in text for text in (*shown, caplog.text))
    for call in proxy.calls:
        assert call.headers.get("Authorization") == (
            None if call.path.startswith("/files/") else f"Bearer {TOKEN}"
        )
    assert any(call.path.startswith("/files/") for call in proxy.calls)
    assert proxy.calls[0].headers["X-Snowflake-Authorization-Token-Type"] == "PROGRAMMATIC_ACCESS_TOKEN"
    created = json.loads(proxy.calls[1].body)
    assert (created["hardware"], created["idle_timeout_seconds"]) == ("B200", 1800)


def test_a_redirect_is_not_followed_and_an_echoed_token_is_not_shown(cortex_server, with_token):
    with proxying(cortex_server.url) as elsewhere:
        reply = Reply.of(
            {"message": f"\x1b[2Jbad {TOKEN}"}, 307, Location=elsewhere.url, x_snowflake_request_id="r-1"
        )
        with (
            proxying(None, lambda _: reply) as proxy,
            pytest.raises(ArcticError, match=r"r-1.*not followed") as caught,
        ):
            with_token(proxy.url)
    assert not elsewhere.calls
    assert not {TOKEN, "\x1b"} & {
        part for part in (TOKEN, "\x1b") if part in "".join(traceback.format_exception(caught.value))
    }


def test_a_wrong_address_is_reported(cortex_server, with_token, monkeypatch):
    with pytest.raises(BackendError, match=r"HTTP 404.*request id [0-9a-f-]{36}.*Check the address"):
        with_token(cortex_server.url, endpoint="cortex-trainng")
    monkeypatch.setattr(rest, "FIRST_CONTACT_PATIENCE_S", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(BackendError, match=r"ConnectError.*Check the address"):
            with_token(f"http://127.0.0.1:{closed.getsockname()[1]}")


def test_a_download_cannot_write_outside_its_folder(cortex_server, make_client, tmp_path):
    def handle(call):
        reply = call.forward()
        if call.route.endswith(":export"):
            reply.body = reply.body.replace(b'"filename":"config.json"', b'"filename":"../escaped"')
        return reply

    with (
        proxying(cortex_server.url, handle) as proxy,
        make_client(**cortex_server.settings(proxy.url)) as client,
        pytest.raises(CheckpointError, match="outside the folder"),
    ):
        client.export_hf(tmp_path / "deep" / "export").result()
    assert not list(tmp_path.glob("deep/*"))
