"""What a request's body and its response may make the coordinator hold, and for how long."""

import base64
import contextlib
import gzip
import json
import socket
import time
import zlib

import pytest

from caps import capped
from meshes import eventually, metric
from raw_http import (
    MIB,
    ask,
    begin,
    chat,
    dial,
    head,
    held,
    outcome,
    response_on,
    server_fixtures,
)

pytestmark = pytest.mark.slow
running, server = server_fixtures()

HEAR = "/v1/audio/transcriptions"
FORM = {"Content_Type": "multipart/form-data; boundary=b"}
FILE = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nsound\r\n--b--\r\n'


def said(answer):
    status, body = answer
    assert status == 200, body
    return body["choices"][0]["message"]["content"]


def admitted(server):
    return metric(None, "stagemesh_requests_total", server.address, code="OK")


def test_stalled_uploads_are_not_all_held_and_shut_nobody_out(server):
    links, start = [], bytes(20 * MIB)
    for _ in range(16):
        links.append(link := dial(server.address))
        link.sendall(head(59 * MIB) + start)
        assert held(server) < 41
    assert said(ask(server, chat("hello"))) == "5 characters"
    answers = list(map(outcome, links))
    assert {status for status, _ in answers} == {408, 429}
    for status, message in answers:
        assert ("limits.client_timeout" if status == 408 else "limits.max_requests") in message


def test_a_stalled_upload_loses_its_place_to_a_real_upload(server):
    links = [dial(server.address) for _ in range(2)]
    for count, link in enumerate(links, 1):  # In turn, so that the first has stalled the longest.
        link.sendall(head(MIB) + bytes(MIB // 2))
        eventually(lambda mib=count / 2: held(server) == mib)
    eventually(lambda: ask(server, chat("a" * MIB))[0] == 200)
    with links[1]:
        status, message = outcome(links[0])
    assert status == 429 and "another needed its place" in message


def test_a_body_is_asked_for_only_if_it_could_be_admitted(server):
    body = chat("a" * MIB)
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            response_on(stack.enter_context(begin(server, chat("wait", stream=True)))).close()
        with dial(server.address) as link:
            link.sendall(head(len(body), Expect="100-continue"))
            assert link.recv(12) == b"HTTP/1.1 429"
    eventually(lambda: not metric(None, "stagemesh_requests_in_flight", server.address))
    link = dial(server.address)
    link.sendall(head(len(body), Expect="100-continue"))
    assert link.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    link.sendall(body)
    assert said(outcome(link)) == f"{MIB} characters"


def test_a_body_counts_until_its_request_ends_and_the_largest_pays(server):
    with begin(server, chat("wait" + "a" * 10 * MIB, stream=True)) as link:
        response_on(link).close()
        assert held(server) >= 20
    # One wide character makes Python's string four times as large.
    status, message = ask(server, chat("😀" + "a" * 40 * MIB))
    assert status == 429 and "limits.max_held_mb" in message


def test_a_body_is_freed_however_its_request_ends(server):
    text = "a" * 33 * MIB  # The C library keeps nothing so large.
    ask(server, chat(text, n=0))
    with capped(server.pid, 200):
        for _ in range(3):
            assert ask(server, chat(text, stream="no"))[0] == 400
            assert ask(server, chat(text)[:-1])[0] == 400
            with begin(server, chat("wait", stream=True, label=text)) as link:
                response_on(link).close()
            eventually(lambda: not held(server))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"a": [' + b"[]," * 5_000_000 + b"[]]}", "too many values"),
        (b'{"a": [' + b"0," * 2**20 + b"0]}", "too many values"),
        (b'{"a": ' + b"[" * 200 + b"]" * 200 + b"}", "the limit is 128 levels"),
        (chat("a", schema='{"a": [' + "[]," * 5_000_000 + "[]]}"), "too many values"),
        (
            chat("a", params={f"s{n}": '{"a": [' + "[]," * 99_000 + "0]}" for n in range(50)}),
            "too many values",
        ),
        (
            json.dumps(
                {"messages": [{"role": "assistant", "tool_calls": [{"arguments": "[" * 999}]}]}
            ).encode(),
            "arguments of tool calls is nested too deeply",
        ),
    ],
    ids=["arrays", "numbers", "deep", "in a string", "in many strings", "arguments"],
)
def test_json_is_limited_in_values_and_depth(server, body, cause):
    with capped(server.pid, 120):
        status, message = ask(server, gzip.compress(body, 1), Content_Encoding="gzip")
    assert status == 400 and cause in message


def test_heavy_json_within_the_limits_arrives(server):
    schema = {"type": "string"}
    for _ in range(10):
        schema = {"type": "object", "properties": {"a": schema}}
    tools = [{"type": "function", "function": {"parameters": schema}}] * 50
    text = '[{"\\",' * 300_000
    assert said(ask(server, chat(text, tools=tools))) == f"{len(text)} characters"


def test_an_encoding_that_is_cut_short_is_never_taken_for_whole(server):
    body, before = chat("hello"), admitted(server)
    packed = {"gzip": gzip.compress(body), "deflate": zlib.compress(body)}
    for name, data in packed.items():
        for cut in (data[:-1], data[:-4], data[:-8], data[:-1] + b"?", data + b"\x1f"):
            status, message = ask(server, cut, Content_Encoding=name)
            assert status == 400 and "cut short" in message
    for size in range(len(FILE) - 2):
        assert ask(server, FILE[:size], HEAR, **FORM)[0] == 400
    assert ask(server, gzip.compress(FILE)[:-4], HEAR, Content_Encoding="gzip", **FORM)[0] == 400
    for start in (
        head(len(body) + 1) + body,
        head(None) + b"%x\r\n%s\r\n" % (len(body), body),
        head(None, HEAR, **FORM) + b"%x\r\n%s\r\n" % (len(FILE) + 4, FILE + b"\r\n\r\n"),
    ):
        with dial(server.address) as link:
            link.sendall(start)
            eventually(lambda: held(server))
            link.shutdown(socket.SHUT_WR)
            with contextlib.suppress(ConnectionError):
                assert not link.recv(100).startswith(b"HTTP/1.1 200")
        eventually(lambda: not held(server))
    assert admitted(server) == before
    for name, data in [
        *packed.items(),
        ("gzip", gzip.compress(body[:9]) + gzip.compress(body[9:])),
        ("deflate", zlib.compress(body, wbits=-15)),
    ]:
        assert said(ask(server, data, Content_Encoding=name)) == "5 characters"
    assert ask(server, b"preamble\r\n" + FILE, HEAR, **FORM) == (200, {"text": "5 bytes"})


def test_a_file_does_not_end_at_a_line_that_only_begins_like_the_last(server):
    status, message = ask(server, FILE.replace(b"sound", b"so\r\n--b--und"), HEAR, **FORM)
    assert status == 400 and "not a whole multipart form" in message
    for end in (b"", b" \r\n", b"\r\nepilogue"):
        assert ask(server, FILE[:-2] + end, HEAR, **FORM) == (200, {"text": "5 bytes"})


def test_a_body_may_come_a_byte_at_a_time(server):
    link, body = dial(server.address), chat("a" * 50_000)
    link.sendall(head(None) + b"".join(b"1\r\n%c\r\n" % each for each in body) + b"0\r\n\r\n")
    assert said(outcome(link)) == "50000 characters"


def test_a_response_that_is_never_read_counts_and_is_dropped(server):
    whole, streamed = begin(server, chat("30 1024")), begin(server, chat("1 20480", stream=True))
    with whole, streamed:
        eventually(lambda: held(server) >= 50)
        eventually(lambda: not held(server))
        for link in (whole, streamed):
            with pytest.raises(ConnectionResetError):
                while link.recv(MIB):
                    pass


def test_a_stream_that_fails_inside_an_event_adds_nothing_to_it(server, tmp_path):
    body = json.dumps({"prompt": ["a", str(tmp_path / "fail")], "stream": True}).encode()
    with begin(server, body, "/v1/completions") as link, response_on(link) as response:
        assert response.read(6) == b"data: "
        (tmp_path / "fail").touch()
        with contextlib.suppress(ConnectionResetError):
            assert json.loads(response.read().partition(b"\n\n")[0])


def test_a_slow_and_steady_reader_gets_all(server):
    with contextlib.ExitStack() as stack:
        bodies = chat("1 8192"), chat("1 8192", stream=True)
        links = [stack.enter_context(begin(server, body)) for body in bodies]
        read = {stack.enter_context(response_on(link)): b"" for link in links}
        for _ in range(40):  # Too slowly for the kernel to ask for more within stall_timeout.
            for response in read:
                read[response] += response.read(16 * 1024)
            time.sleep(0.1)
        whole, streamed = (start + response.read() for response, start in read.items())
    assert whole.count(b"x" * 1024) == streamed.count(b"x" * 1024) == 8192
    assert whole.endswith(b"}") and streamed.endswith(b"[DONE]\n\n")


def test_what_is_collected_for_a_whole_answer_counts(server):
    status, message = ask(server, chat("200 1024"))
    assert status == 429 and "limits.max_held_mb" in message


def test_stored_responses_count_and_give_way_to_requests(server):
    def store():
        body = json.dumps({"input": "a" * 20 * MIB}).encode()
        return "/v1/responses/" + ask(server, body, "/v1/responses")[1]["id"]

    paths = [store() for _ in range(3)]
    assert held(server) >= 60
    picture = "data:image/png;base64," + base64.b64encode(bytes(42 * MIB)).decode()
    assert said(ask(server, chat("a", label=picture))) == "1 characters"
    assert [ask(server, b"", path, "DELETE")[0] for path in paths] == [404, 200, 200]


def test_a_clients_text_makes_no_line_of_its_own(server):
    evil = "a\r\nX-Evil: 1\n\nevent: evil\ndata: evil\n\n"
    path = "/v1/models/a%0d%0aX-Evil:%201"
    body = {"input": "a", "stream": True, "store": False, "instructions": evil, "model": evil}
    for link in (
        begin(server, b"", path, "GET"),
        begin(server, chat("a", params={evil: {evil: 1}}, stream=True)),
        begin(server, json.dumps(body | {"metadata": {evil: evil}}).encode(), "/v1/responses"),
    ):
        with link, response_on(link) as response:
            lines = response.read().splitlines()
        assert "X-Evil" not in response.headers and any(b"Evil" in line for line in lines)
        assert not [e for e in lines if e.startswith((b"X-Evil", b"event: evil", b"data: evil"))]
