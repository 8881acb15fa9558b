"""Who gets a socket at /v1/realtime, how a refusal reaches them, and how a socket ends."""

import contextlib
import json
import shutil
import socket
import ssl
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import meshes
from http_kit import address_of
from live_stages import STAGES
from meshes import background, eventually, free_address, is_ready, metric, serving, write_pipeline
from paths import SUPPORT
from realtime_kit import encoded, message, validated
from stagemesh import Client

TOKEN = "a/key=with, %41 and (more)"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
KEY = "openai-insecure-api-key."


def pipeline(folder, name, stage="answer", **limits):
    (folder := folder / name).mkdir()
    for module in ("live_stages.py", "http_stages.py"):
        (folder / module).symlink_to(SUPPORT / module)
    return write_pipeline(folder, {stage: STAGES[stage]}, name=name, limits=limits)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Two pipelines that chat, behind a token and TLS."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    folder = tmp_path_factory.mktemp("realtime")
    cert, key, log = folder / "cert.pem", folder / "key.pem", folder / "log"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(["openssl", *request.split(), *more], check=True, capture_output=True)
    (folder / "token").write_text(TOKEN)
    files = pipeline(folder, "one", max_sessions=1), pipeline(folder, "two")
    address, flags = free_address(), ["--tls-cert", cert, "--tls-key", key]
    flags += ["--listen", address, "--http", "127.0.0.1:0", "--token-file", folder / "token"]
    with (
        log.open("w") as output,
        background("serve", *files, *flags, stderr=output),
        Client(address, token=TOKEN, tls=cert) as client,
    ):
        eventually(lambda: is_ready(client, "one") and is_ready(client, "two"), 60)
        http = client.describe(model="one").http_address
        tls = ssl.create_default_context(cafile=cert)
        # This client reads and writes in two threads, and now and then hangs on 1.3's late tickets.
        tls.maximum_version = ssl.TLSVersion.TLSv1_2

        def dial(model="two", **options):
            return connect(
                f"wss://{http}/v1/realtime?model={model}", ssl=tls, proxy=None, **options
            )

        yield SimpleNamespace(dial=dial, log=log, http=http, tls=tls)
    assert "Traceback" not in log.read_text()


@contextlib.contextmanager
def by_hand(address, headers=b"", tls=None):
    """A socket that has asked for a session, and that reads and answers nothing by itself."""
    host, port = address.split(":")
    link = socket.create_connection((host, port), timeout=60)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    with tls.wrap_socket(link, server_hostname=host) if tls else link as link:
        link.sendall(
            b"GET /v1/realtime?model=two HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\n"
            b"Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
            b"Sec-WebSocket-Key: %s\r\n%s\r\n" % (encoded(bytes(16)).encode(), headers)
        )
        yield link


def frame(type, **fields):
    data = json.dumps({"type": type, **fields}).encode()
    return b"\x81\xff" + len(data).to_bytes(8) + bytes(4) + data


def read_until(link, wanted):
    received = b""
    while wanted not in received:
        piece = link.recv(4096)
        assert piece, received
        received += piece
    return received


def status_of(dial, **options):
    with pytest.raises(InvalidStatus) as refusal:
        dial(**options)
    assert json.loads(refusal.value.response.body)["error"]["message"]
    return refusal.value.response.status_code


def last_words(link):
    """The error that the server sends, and the code and reason that it then closes with."""
    error = validated(link.recv())["error"]
    with pytest.raises(ConnectionClosed) as closed:
        link.recv()
    assert error["message"].startswith(closed.value.rcvd.reason) and closed.value.rcvd.reason
    return error, closed.value.rcvd.code


def test_the_key_is_a_header_or_a_subprotocol_and_is_never_repeated(server):
    key = KEY + quote(TOKEN, safe="")
    for options, chosen in [
        ({"additional_headers": BEARER}, None),
        ({"subprotocols": [key, "realtime", "openai-project.a"]}, "realtime"),
        ({"subprotocols": [key], "origin": "https://a-page-that-has-the-key.example"}, None),
    ]:
        with server.dial(**options) as link:
            assert validated(link.recv())["type"] == "session.created"
            assert link.subprotocol == chosen
            assert "Sec-WebSocket-Extensions" not in link.response.headers
    assert status_of(server.dial) == 401
    for wrong in (KEY, KEY + "wrong", key[:-3], KEY + "%ff"):
        assert status_of(server.dial, subprotocols=["realtime", wrong]) == 401
    assert not [each for each in (KEY, TOKEN) if each in server.log.read_text()]


def test_a_browsers_cookie_need_not_be_utf8(server):
    key = (KEY + quote(TOKEN, safe="")).encode()
    headers = b"Cookie: name=Ren\xe9\r\nSec-WebSocket-Protocol: realtime, %s\r\n" % key
    with by_hand(server.http, headers, server.tls) as link:
        assert read_until(link, b"\r\n").startswith(b"HTTP/1.1 101")


def test_a_client_that_would_misread_the_session_is_refused(server):
    for model, options, cause in [
        ("two", {"additional_headers": BEARER | {"OpenAI-Beta": "realtime=v1"}}, "beta"),
        ("two", {"subprotocols": ["realtime", "openai-beta.realtime-v1"]}, "beta"),
        ("two&call_id=rtc_1", {}, "'call_id'"),
    ]:
        with server.dial(model, **{"additional_headers": BEARER} | options) as link:
            error, code = last_words(link)
        assert cause in error["message"] and code == 1008


def test_a_client_that_stops_reading_is_cut_off_and_harms_no_other(server):
    def is_cut_off():
        try:
            link.sendall(frame("input_audio_buffer.clear"))
        except OSError:
            return True

    with (
        by_hand(server.http, f"Authorization: Bearer {TOKEN}\r\n".encode(), server.tls) as link,
        server.dial(additional_headers=BEARER) as other,
    ):
        link.sendall(frame("conversation.item.create", item=message("a" * 2**23, id="a")))
        # More than the system's buffers hold, so the server now waits to write.
        read_until(link, b"conversation.item.added")
        link.sendall(12 * frame("conversation.item.retrieve", item_id="a"))
        eventually(is_cut_off)
        other.send(json.dumps({"type": "input_audio_buffer.clear"}))
        kinds = [validated(other.recv())["type"] for _ in range(2)]
        assert kinds == ["session.created", "input_audio_buffer.cleared"]


def test_a_refusal_is_an_event_and_the_reason_for_closing(server):
    with server.dial("gpt-realtime", additional_headers=BEARER) as link:
        error, code = last_words(link)
    assert (error["code"], error["param"], code) == ("model_not_found", "model", 1008)
    assert "'one'" in error["message"] and "'two'" in error["message"]
    with server.dial("one", additional_headers=BEARER) as first:
        first.recv()
        with server.dial("one", additional_headers=BEARER) as second:
            error, code = last_words(second)
    assert "limits.max_sessions" in error["message"] and code == 1013


def test_what_the_pipeline_lacks_is_refused_by_name(server):
    with server.dial(additional_headers=BEARER) as link:
        session = validated(link.recv())["session"]
        assert session["output_modalities"] == ["text"]
        assert session["audio"]["input"]["transcription"] is None
        sound = {"type": "input_audio_buffer.append", "audio": encoded(bytes(4800))}
        for path, event in {
            "model": {"session": {"model": "one"}},
            "output_modalities": {"session": {"output_modalities": ["audio"]}},
            "audio.input.turn_detection": sound,
        }.items():
            link.send(json.dumps({"type": "session.update"} | event))
            assert validated(link.recv())["error"]["param"] == f"session.{path}"


def test_only_a_frame_over_the_limit_closes_the_socket(server):
    with server.dial(additional_headers=BEARER) as link:
        link.recv()
        # Its head is enough: masked text of 64 MiB and one byte.
        link.socket.sendall(b"\x81\xff" + (2**26 + 1).to_bytes(8) + bytes(5))
        with pytest.raises(ConnectionClosed) as closed:
            link.recv()
    assert closed.value.rcvd.code == 1009


def test_without_a_token_other_sites_are_kept_out_and_sessions_end_cleanly(tmp_path):
    with serving(pipeline(tmp_path, "words", "hear"), "--grace", 0.5) as (process, mesh):
        address = address_of(mesh)

        def dial(**options):
            return connect(f"ws://{address}/v1/realtime", proxy=None, **options)

        for origin in ("https://elsewhere.example", "null"):
            assert status_of(dial, origin=origin, subprotocols=["realtime", KEY + "a"]) == 403
        with dial(origin=f"http://{address}") as link:
            assert validated(link.recv())["session"]["type"] == "transcription"
            link.send(json.dumps({"type": "session.update", "session": {"type": "realtime"}}))
            assert validated(link.recv())["error"]["param"] == "session.type"
            process.terminate()
            error, code = last_words(link)
        assert error["message"].startswith("the coordinator is shutting down") and code == 1013


def test_a_client_that_answers_no_ping_is_dropped(tmp_path, monkeypatch):
    quick = (
        "from stagemesh_coordinator.http.openai.realtime import routes\n"
        "from stagemesh_coordinator.cli import main\n"
        "routes.HEARTBEAT_SECONDS = 0.2\nmain()"
    )
    monkeypatch.setattr(meshes, "COMMAND", [sys.executable, "-c", quick])
    with serving(pipeline(tmp_path, "two")) as (_, mesh), by_hand(address_of(mesh)) as link:
        received = link.makefile("rb").read()
        assert b"session.created" in received
        assert received.endswith(b"\x89\x00")  # the ping
        eventually(lambda: metric(mesh, "stagemesh_live_sessions") == 0)
