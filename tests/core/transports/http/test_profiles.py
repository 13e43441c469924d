"""Snowflake profiles, through the real Connector, against an account on loopback."""

import asyncio
import base64
import json
import logging
import os
import pickle
import subprocess
import sys
import threading
import traceback
import webbrowser
from contextlib import ExitStack
from importlib.metadata import version
from urllib.parse import urlsplit

import httpx
import pytest

from arctic_core import ArcticRLClientConfig, BackendError, ConfigError
from arctic_core.transports.http.connection import rest, session
from arctic_core.transports.http.connection.endpoint import find_endpoint
from tests.support import reference
from tests.support.environment import unchanged_environment
from tests.support.processes import wait_until
from tests.support.servers import proxying
from tests.support.snowflake_account import HIDDEN_HOST, PASSWORD, Account, company_proxy, private_certificate

CONFIG_MANAGER = pytest.importorskip("snowflake.connector.config_manager").CONFIG_MANAGER
# Version 5 of the Connector has no other switch for its requests to the clouds' metadata addresses.
NEEDED_VARIABLE = (
    "SNOWFLAKE_DISABLE_PLATFORM_DETECTION" if version("snowflake-connector-python") >= "5" else None
)

pytestmark = [
    pytest.mark.usefixtures("quick_polls"),
    # Version 5 of the Connector has dropped these keys, which keep version 4 on loopback and quick.
    pytest.mark.filterwarnings("ignore:.*'(disable_ocsp_checks|network_timeout)'"),
    pytest.mark.filterwarnings("ignore:.*Connection.rest' is retained"),
]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Snowflake's folder. The Connector fixes its place on import."""
    folder = tmp_path / "snowflake"
    folder.mkdir()
    monkeypatch.setattr(CONFIG_MANAGER, "file_path", folder / "config.toml")
    slices = [each._replace(path=folder / "connections.toml") for each in CONFIG_MANAGER._slices]
    monkeypatch.setattr(CONFIG_MANAGER, "_slices", slices)
    for name in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE", "https_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SNOWFLAKE_HOME", str(folder))
    monkeypatch.setattr(session, "_sessions", {})
    monkeypatch.setattr(session, "_own_sources", {})
    yield folder
    for each in session._sessions.values():
        if each._connection is not None:
            each._connection.close()


def write(file, text):
    file.write_bytes(text.encode())
    file.chmod(0o600)


@pytest.fixture
def open_account(home):
    """Starts an account, and makes it the default profile's."""
    with ExitStack() as stack:

        def start(target=None, tls=None, **keys):
            account = Account()
            account.front = stack.enter_context(proxying(target, account, tls))
            account.port = urlsplit(account.front.url).port

            def write_profile(**changes):
                profile = {"account": "org-account", "host": "127.0.0.1", "port": account.port, "user": "me"}
                profile |= {"protocol": "https" if tls else "http", "disable_ocsp_checks": True}
                profile |= (keys or {"password": PASSWORD}) | changes
                lines = [f"{key} = {json.dumps(value)}" for key, value in profile.items()]
                write(home / "connections.toml", "\n".join(["[default]", *lines]))

            write_profile()
            account.write_profile = write_profile
            return account

        yield start


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return private_certificate(tmp_path_factory.mktemp("company"))


def endpoint(**cortex):
    return find_endpoint(ArcticRLClientConfig(model_name="m", backend="cortex", cortex=cortex))


def ask(times=1, size=0, **cortex):
    """Sends that many requests at once, none of which may be sent twice if it might have run."""

    async def run():
        client = rest.RestClient(endpoint(**cortex))
        body = [memoryview(bytes(size))]
        try:
            calls = [client.call("POST", "/job/step", body=body, resend=False) for _ in range(times)]
            return [reply["size"] for reply in await asyncio.gather(*calls)]
        finally:
            await client.close()

    return asyncio.run(run())


def browser_that_signs_in(url, *_, **__):
    callback = url.replace("https", "http", 1)
    threading.Thread(target=httpx.get, args=[callback], kwargs={"trust_env": False}).start()
    return True


def test_the_profile_is_chosen_as_snowflakes_sdk_chooses_it(home, monkeypatch):
    accounts = {"default": "My_Org-a", "b": "b.cn-north-1.aws", "saved": "c.eu-west-1"}
    text = "".join(f'[{name}]\r\nACCOUNT = "{account}"\r\n' for name, account in accounts.items())
    write(home / "connections.toml", text + 'database = "MINE"')
    first = "https://my-org-a.snowflakecomputing.com/api/v2/databases/CORTEX_TRAINING_DB/schemas/PUBLIC/"
    assert endpoint().url == first + "cortex-training"
    monkeypatch.setenv("SNOWFLAKE_DEFAULT_CONNECTION_NAME", "b")
    assert endpoint().url.startswith("https://b.cn-north-1.aws.snowflakecomputing.cn/")
    (home / "cortex-training").mkdir()
    write(saved := home / "cortex-training" / "config.json", '{"profile": "saved"}')
    assert endpoint().url.startswith("https://c.eu-west-1.snowflakecomputing.com/api/v2/databases/MINE/")
    assert endpoint(connection="default").url.startswith(first)
    assert endpoint(pat_env_var="MY_PAT").token_source == "env:MY_PAT"
    with pytest.raises(ConfigError, match=r"no connection 'defalt'\. Did you mean 'default'"):
        endpoint(connection="defalt")
    for text in ('{"profile": "gone"}', "[]", "{"):
        write(saved, text)
        with pytest.raises(ConfigError, match=r"config\.json.*cortex-training login"):
            endpoint()
    monkeypatch.setenv("ARCTIC_CORTEX_HOST", "other.example")
    assert endpoint().token_source == "env:CORTEX_PAT"  # a profile's secret is for its own host


@pytest.mark.parametrize(
    ("text", "mode", "message"),
    [
        (f"[default]\npassword = {PASSWORD}", 0o600, r"\(line 2\).*TOML"),
        ("[default]\n[default]", 0o600, "given twice"),
        ("[default]", 0o666, "chmod 600"),
        ('[default]\nhost = "a.invalid"\nprotocol = "http"', 0o600, "unencrypted"),
    ],
)
def test_a_bad_profile_is_explained_without_its_secret(text, mode, message, home):
    write(home / "connections.toml", text)
    (home / "connections.toml").chmod(mode)
    with pytest.raises(ConfigError, match=message) as caught:
        endpoint().session()
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("kind", ["snowflake", "snowflake_jwt", "oauth", "programmatic_access_token", "sso"])
def test_each_kind_of_profile_signs_in_with_its_role(kind, open_account, home, monkeypatch):
    keys, field, expected = {"authenticator": kind, "token_file_path": str(home / "token")}, "TOKEN", PASSWORD
    write(home / "token", PASSWORD + "\n")
    if kind == "snowflake":
        keys, field = {"password": PASSWORD}, "PASSWORD"
    elif kind == "snowflake_jwt":
        subprocess.run(
            ["openssl", "genpkey", "-quiet", "-algorithm", "RSA", "-out", home / "key"], check=True
        )
        keys = {"authenticator": kind, "private_key_file": str(home / "key")}
        field, expected = "AUTHENTICATOR", "SNOWFLAKE_JWT"
    elif kind == "sso":
        if not sys.modules["snowflake.connector"].__version__.startswith("4."):
            pytest.skip("this Connector would open a real browser")
        monkeypatch.setattr(webbrowser, "open", browser_that_signs_in)
        keys = {"authenticator": "externalbrowser", "client_store_temporary_credential": False}
        expected = "from-the-browser"
    account = open_account(role="TRAINER", **keys)
    assert ask() + ask() == [0, 0]
    (login,) = account.logins
    assert login[field] == expected
    assert "roleName=TRAINER" in login["query"]
    assert login["SESSION_PARAMETERS"]["CLIENT_SESSION_KEEP_ALIVE"] in (True, "true")
    # Version 4 reports what it found at the metadata addresses, and version 5 leaves out an empty finding.
    assert login["CLIENT_ENVIRONMENT"].get("PLATFORM", ["disabled"]) == ["disabled"]
    endpoint().session()._connection.close()
    assert not [call for call in account.front.calls if "telemetry" in call.path]


@pytest.mark.parametrize("status", [401, 200])
def test_an_expired_token_is_renewed_once_for_all_who_wait(status, open_account):
    account = open_account()
    account.expiry_status = status
    ask()
    for renewals in (1, 2):
        account.tokens.clear()
        assert ask(8, size=(size := 2 * rest.PIECE_BYTES + 1)) == [size] * 8
        assert (len(account.logins), account.num_renewals) == (1, renewals)
    account.tokens.clear()
    account.master_tokens.clear()
    assert ask(8) == [0] * 8
    assert len(account.logins) == 2


def test_an_outage_while_renewing_is_waited_out(open_account, monkeypatch):
    account = open_account(password=PASSWORD, network_timeout=1, login_timeout=1)
    ask()
    account.tokens.clear()

    def handle(call):
        account.is_up = account.front.count("step") > 2  # until the request has been sent again
        return account(call)

    account.front.handle = handle
    monkeypatch.setattr(rest, "FIRST_CONTACT_PATIENCE_S", 60)
    assert ask() == [0]
    assert (len(account.logins), account.num_renewals) == (1, 1)


def test_a_refused_password_is_tried_once_and_not_shown(open_account):
    account = open_account()
    account.takes_logins = False
    with pytest.raises(ConfigError, match=r"connection 'default'.*Incorrect username") as caught:
        ask(8)
    assert len(account.logins) == 1
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_a_service_that_takes_no_token_is_not_asked_for_ever(open_account):
    account = open_account()
    account.front.handle = lambda call: (call.route == "step" and account.tokens.clear()) or account(call)
    with pytest.raises(BackendError, match=r"401.*\[token\] has expired"):
        ask()
    assert account.front.count("step") == 2


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"])
@pytest.mark.parametrize("named_in", ["profile", "environment"])
def test_a_company_proxy_and_its_certificate_work(variable, named_in, open_account, certificate, monkeypatch):
    account = open_account(tls=certificate[1])
    monkeypatch.setenv(variable, certificate[0])
    with company_proxy(account.port) as (port, heads):
        if named_in == "profile":
            proxy = {
                "proxy_host": "127.0.0.1",
                "proxy_port": port,
                "proxy_user": "me",
                "proxy_password": "pw",
            }
            account.write_profile(host=HIDDEN_HOST, **proxy)
        else:
            account.write_profile(host=HIDDEN_HOST)
            monkeypatch.setenv("HTTPS_PROXY", f"http://me:pw@127.0.0.1:{port}")
        with unchanged_environment(but=NEEDED_VARIABLE):
            assert ask() == [0]
    assert len(heads) >= 2
    assert all(HIDDEN_HOST in head and base64.b64encode(b"me:pw").decode() in head for head in heads)


def test_signing_in_detects_no_platform_and_leaves_the_environment_alone(open_account, monkeypatch):
    account = open_account()
    monkeypatch.delenv("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", raising=False)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    with unchanged_environment(but=NEEDED_VARIABLE):
        assert ask() == [0]
    if NEEDED_VARIABLE:
        assert os.environ[NEEDED_VARIABLE] == "true"
    else:
        assert account.logins[0]["CLIENT_ENVIRONMENT"]["PLATFORM"] == ["disabled"]


def test_an_unknown_certificate_is_refused_with_the_remedy(open_account, certificate, monkeypatch):
    account = open_account(tls=certificate[1], password=PASSWORD, login_timeout=1)
    monkeypatch.setattr(rest, "FIRST_CONTACT_PATIENCE_S", 0.1)
    with pytest.raises(ConfigError, match="REQUESTS_CA_BUNDLE or SSL_CERT_FILE"):
        ask()
    with pytest.raises(BackendError, match="REQUESTS_CA_BUNDLE or SSL_CERT_FILE"):
        ask(base_url=account.front.url)
    assert not account.front.calls


ATTACHED = """
import pickle, sys
from arctic_core import create_arctic_rl_client
with create_arctic_rl_client(pickle.loads(bytes.fromhex(sys.argv[1]))) as client:
    for _ in sys.stdin:
        client.generate([[1, 2]], {"max_tokens": 1}).result()
        print("snowflake.connector" in sys.modules, flush=True)
"""


def test_attached_processes_share_the_session(open_account, cortex_server, make_client, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    account = open_account(cortex_server.url)
    with make_client(backend="cortex") as client:
        account.takes_logins = False  # as when an OAuth token has expired, or nobody is at the browser
        sent = pickle.dumps(client.reconnect_config())
        command = [sys.executable, "-c", ATTACHED, sent.hex()]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as attached:
            for _ in range(3):
                print(file=attached.stdin, flush=True)
                assert attached.stdout.readline() == "False\n"
                account.tokens.clear()
                client.fwd_bwd(reference.grouped_samples(), "cross_entropy")
                assert client.step().result().grad_norm > 0
                account.tokens.clear()
        client.export_hf(tmp_path / "export").result()
    assert len(account.logins) == 1
    signed = {
        call.path.startswith("/files/") for call in account.front.calls if "Authorization" in call.headers
    }
    assert signed == {False}
    for secret in (PASSWORD, *account.tokens, *account.master_tokens):
        assert secret not in caplog.text + str(sent)


OWNER = """
import sys
from arctic_core import create_arctic_rl_client
client = create_arctic_rl_client({"model_name": sys.argv[1], "backend": "cortex", "training_gpus": 0})
for _ in sys.stdin:
    client.generate([[1, 2]], {"max_tokens": 1}).result()
    print(client.jobs.sampling.partition(":")[0], flush=True)
"""


def test_the_watchdog_renews_the_session_of_a_killed_owner(
    open_account, cortex_server, certificate, tiny_model, tmp_path
):
    account = open_account(cortex_server.url, certificate[1])
    variables = os.environ | {"REQUESTS_CA_BUNDLE": certificate[0], "TMPDIR": str(tmp_path.parent)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER, tiny_model()], env=variables, **pipes) as owner:
        for _ in range(2):  # the second time with a new session, of which the watchdog must hear
            account.tokens.clear()
            account.master_tokens.clear()
            print(file=owner.stdin, flush=True)
            job = cortex_server.board.get(owner.stdout.readline().strip())
        assert job in cortex_server.board.active
        account.takes_logins = False
        account.tokens.clear()
        owner.kill()
    wait_until(lambda: job not in cortex_server.board.active)
    assert len(account.logins) == 2
