"""The server's validation, ETags, stores and sockets."""

import hashlib
import http.client
import json
import os
import random
import socket
import sqlite3
import threading
import time
import tracemalloc
import types
from contextlib import ExitStack, closing

import pytest
from helpers import (
    connect_to,
    linux_only,
    make_request,
    make_request_head,
    make_response,
    make_script,
    posix_only,
    run_python,
    start_python,
    wait_until,
)
from support import (
    ANY_PORT,
    AUTH,
    MESSAGE,
    TOKEN,
    ListChannel,
    execute_sql,
    get_contents,
    make_message,
    read_contents,
    run_in_threads,
    run_server,
    send_request,
)

import channels
from channels import HttpChannel, SqliteChannel

# --- Requests ---


INVALID_REQUESTS = [
    (401, "token", make_request(make_request(MESSAGE), token="wrong")),
    (401, "token", make_request(MESSAGE, token="é")),
    (401, "token", b"PUT /nowhere HTTP/1.1\r\n\r\n"),
    (401, "token", make_request_head(headers="Content-Length: 9\r\n", token="")),
    (400, "%3F", make_request(MESSAGE, line="POST /channels/why?")),
    (400, "%3F", make_request(MESSAGE, line="POST /channels/q?a=1")),
    (400, "%2F", make_request(MESSAGE, line="POST /channels//report")),
    (400, "%23", make_request(MESSAGE, line="POST /channels/issue#12")),
    (400, "content is missing or null", make_request(b'{"agent_name": "A", "content": null}')),
    (400, "object", make_request(b"[]")),
    (400, "limit", make_request_head("GET /channels/default", "Channels-Rows: [null, -1]\r\n")),
    (400, "JSON", make_request_head("GET /channels/default", "Channels-Rows: 7\r\n")),
    (404, "/channels/", make_request(MESSAGE, line="POST /other")),
    (404, "/channels/", make_request_head("GET /channels/")),
    (405, "method", make_request(MESSAGE, line="PUT /channels/default")),
    (411, "Content-Length", make_request_head()),
    (
        411,
        "Content-Length",
        make_request_head(headers="Transfer-Encoding: chunked\r\n") + b"0\r\n\r\n",
    ),
    (413, "16 MiB", make_request_head(headers=f"Content-Length: {2**24 + 1}\r\n")),
    (400, "Content-Length", make_request_head(headers="Content-Length: -1\r\n")),
    (
        400,
        "Content-Length",
        make_request_head(headers="Content-Length: 1\r\nContent-Length: 2\r\n"),
    ),
    (400, "shorter", make_request_head(headers="Content-Length: 99\r\n") + MESSAGE),
    (400, "JSON", make_request(b"{")),
    (400, "JSON", make_request(b"[" * 100_000)),
    (400, "agent_name", make_request(b'{"content": "x"}')),
    (400, "UTF-8", make_request(rb'{"agent_name": "A", "content": "\ud83d"}')),
    (400, "UTF-8", make_request(MESSAGE, line="POST /channels/%FF")),
    (400, "request", b"nonsense\r\n\r\n"),
]


@pytest.mark.parametrize("status, cause, sent", INVALID_REQUESTS, ids=range(len(INVALID_REQUESTS)))
def test_server_rejects_invalid_request(server, db, status, cause, sent):
    with connect_to(server) as client, client.makefile("rb") as received:
        client.sendall(sent)
        client.shutdown(socket.SHUT_WR)
        headers, body = received.read().split(b"\r\n\r\n")
    assert headers.startswith(b"HTTP/1.1 %d " % status)
    assert cause in json.loads(body)["error"]
    assert b"\r\nDate: " in headers
    assert read_contents(db) == []


def test_server_supports_expect_100_continue(server, db):
    expect = f"Content-Length: {len(MESSAGE)}\r\nExpect: 100-continue\r\n"
    with connect_to(server) as client:
        client.sendall(make_request_head(headers=expect))
        assert client.recv(99).startswith(b"HTTP/1.1 100")
        client.sendall(MESSAGE)
        assert client.recv(99).startswith(b"HTTP/1.1 201")
    assert read_contents(db) == ["x"]


def test_client_continues_after_413(server):
    with HttpChannel(server.url + "/channels/c", AUTH) as channel:
        with pytest.raises(channels.HTTPStatusError, match="413"):
            channel.post("A", "x" * 2**24)
        channel.post("A", "small")
        assert get_contents(channel.messages()) == ["small"]
    # This client sends the complete body before it reads the response.
    assert send_request(server, "POST", body=b" " * 2**25).status == 413


@pytest.mark.parametrize("backend", ["path", "function"])
@pytest.mark.parametrize("method", ["POST", "DELETE"])
@pytest.mark.parametrize("header", ["If-Match", "If-None-Match", "If-Unmodified-Since"])
def test_server_rejects_conditional_write(channel, db, backend, method, header):
    channel.post("A", "kept")
    store = db if backend == "path" else lambda name: SqliteChannel(db, name)
    with run_server(channels.make_server(store, **ANY_PORT)) as server:
        for etag in send_request(server).headers["ETag"], '"stale"', "*":
            rejection = send_request(server, method, body=MESSAGE, headers={**AUTH, header: etag})
            assert rejection.status == 400
            assert header.encode() in rejection.body
    assert read_contents(db) == ["kept"]


# --- ETags ---


def test_etag_depends_only_on_content(server, channel, db):
    def get_etag(server):
        return send_request(server).headers["ETag"]

    channel.post("A", "one")
    first = get_etag(server)
    for index in range(300):
        send_request(server, path=f"/channels/{index}")
    equal_channel = ListChannel([make_message("A", "one")])
    with run_server(channels.make_server(lambda _: equal_channel, **ANY_PORT)) as other:
        assert get_etag(server) == get_etag(other) == first
    for change in "content = 'One'", "agent_name = 'Ao', content = 'ne'":
        execute_sql(db, f"UPDATE messages SET {change}")
        assert get_etag(server) != first


def test_etag_hashes_only_new_rows(server, channel, db, monkeypatch):
    hashed = []
    sha256 = hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda data: hashed.append(data) or sha256(data))
    channel.post_many([make_message("A", "x")] * 5)
    for change in "SELECT 1", "SELECT 1", "INSERT INTO messages VALUES (9, 'default', '', '', '')":
        execute_sql(db, change)
        send_request(server)
    assert len(hashed) == 6


def test_client_downloads_only_missing_rows(server, channel, mock_server):
    def forward_request(handler):
        response = send_request(server, headers=dict(handler.headers))
        responses.append((response.status, response.body.count(b"text")))
        del response.headers["Content-Length"]  # `make_response` adds this header.
        headers = "".join(f"{name}: {value}\r\n" for name, value in response.headers.items())
        handler.wfile.write(make_response(f"{response.status} OK", response.body, headers))

    responses = []
    proxy = mock_server(forward_request)
    channel.post_many(
        [make_message("A", "text"), make_message("B", "text"), make_message("A", "text")]
    )
    with HttpChannel(proxy.url + "/channels/default", AUTH) as remote:
        assert remote.messages() == remote.messages() == channel.messages()
        channel.post("B", "text")
        assert remote.messages() == channel.messages()
        assert remote.fetch_messages("A", 1) == channel.fetch_messages("A", 1)
        assert remote.fetch_messages() == channel.fetch_messages()
    assert responses == [(200, 3), (304, 0), (226, 1), (200, 1), (304, 0)]
    assert json.loads(send_request(server).body) == channel.messages()


@pytest.mark.parametrize("seed", range(3))
def test_clients_match_list_model_through_edits_and_restarts(db, seed):
    rng = random.Random(seed)
    expected = []
    port = 0
    with ExitStack() as stack:
        users = [stack.enter_context(SqliteChannel(db)) for _ in range(2)]
        for _ in range(4):
            with run_server(channels.make_server(db, token=TOKEN, port=port)) as server:
                if not port:
                    port = server.server_port
                    url = server.url + "/channels/default"
                    users += [stack.enter_context(HttpChannel(url, AUTH)) for _ in range(3)]
                for _ in range(120):
                    user = rng.choice(users)
                    text = rng.choice("xyz")
                    action = rng.random()
                    if action < 0.3:
                        user.post("A", text)
                        expected.append(text)
                    elif action < 0.33:
                        user.clear()
                        expected = []
                    elif action < 0.45 and expected:
                        edit_with_sql(rng, db, users[0].conn, expected, text)
                    else:
                        assert get_contents(user.messages()) == expected


def edit_with_sql(rng, db, own_connection, expected, text):
    index = rng.randrange(len(expected))
    where = f"WHERE id = (SELECT id FROM messages ORDER BY id LIMIT 1 OFFSET {index})"
    with closing(sqlite3.connect(db)) as external:
        with rng.choice([external, own_connection]) as connection:
            if rng.random() < 0.5:
                connection.execute(f"UPDATE messages SET content = ? {where}", (text,))
                expected[index] = text
            else:
                connection.execute(f"DELETE FROM messages {where}")
                del expected[index]


def test_etag_cache_holds_no_second_copy_after_external_write(server, db):
    execute_sql(db, "INSERT INTO messages VALUES (NULL, 'default', 'A', ?, '')", "x" * 5_000_000)
    tracemalloc.start()
    etag = send_request(server).headers["ETag"]
    execute_sql(db, "INSERT INTO messages VALUES (NULL, 'other', 'A', 'x', '')")
    for _ in range(2):  # The second read fills the store's cache.
        assert send_request(server, headers={**AUTH, "If-None-Match": etag}).status == 304
    wait_until(lambda: not server.clients)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 5_000_000 < size < 7_000_000


# --- Stores ---


def test_memory_store_keeps_every_conversation():
    with run_server(channels.make_server(":memory:", **ANY_PORT)) as server:
        for index in range(300):
            send_request(server, "POST", f"/channels/{index}", MESSAGE)
        assert json.loads(send_request(server, path="/channels/0").body) == [make_message("A", "x")]


def test_function_store_limits_open_channels():
    opened, peaks = [], []

    class Counted(ListChannel):
        def __init__(self, name):
            self.name = name
            opened.append(name)
            peaks.append((len(opened), opened.count(name)))

        def messages(self):
            time.sleep(0.05)
            return []

        def close(self):
            opened.remove(self.name)

    with run_server(channels.make_server(Counted, **ANY_PORT)) as server:
        responses = run_in_threads(90, lambda n: send_request(server, path=f"/channels/{n // 2}"))
        assert {response.status for response in responses} == {200}
    assert max(peaks) <= (20, 1)
    assert {same_name_count for _, same_name_count in peaks} == {1}
    assert opened == []


@linux_only
@pytest.mark.parametrize("backend", ["path", "function"])
def test_store_limits_open_files(db, backend):
    opened, closed = [], []

    class Counted(SqliteChannel):
        def __init__(self, name):
            super().__init__(db, name)
            opened.append(name)

        def close(self):
            super().close()
            closed.append(self.name)

    before = len(os.listdir("/proc/self/fd"))
    store = db if backend == "path" else Counted
    with run_server(channels.make_server(store, **ANY_PORT)) as server:
        for index in range(300):
            assert send_request(server, "POST", f"/channels/{index}", MESSAGE).status == 201
        assert len(os.listdir("/proc/self/fd")) < before + 100
    assert len(read_contents(db)) == 300
    assert sorted(closed) == sorted(opened)


def test_slow_channel_blocks_no_other_conversation():
    barrier = threading.Barrier(2)

    def open_channel(name):
        barrier.wait(3)
        return ListChannel([])

    with run_server(channels.make_server(open_channel, **ANY_PORT)) as server:
        responses = run_in_threads(2, lambda name: send_request(server, path=f"/channels/{name}"))
        assert [response.status for response in responses] == [200] * 2


# --- Sockets ---


@posix_only
def test_server_without_free_descriptors_waits_and_responds(db):
    code = f"""
        import resource
        server = make_server(sys.argv[1], token="{TOKEN}", port=0)
        accept = server.socket.accept
        attempts = []
        type(server.socket).accept = lambda _: attempts.append(1) or accept()
        limit = os.dup(0)
        os.close(limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit + 1, limit + 1))  # One client fits.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(server.server_port, flush=True)
        sys.stdin.readline()
        print(len(attempts), flush=True)
    """
    with start_python(*make_script(code), db) as child:
        server = types.SimpleNamespace(server_port=int(child.stdout.readline()))
        with connect_to(server) as first, connect_to(server) as second:
            time.sleep(0.3)
            for client in first, second:
                client.sendall(make_request(MESSAGE))
                assert client.recv(999).startswith(b"HTTP/1.1 201")
                client.sendall(make_request_head("GET /channels/default"))
                assert client.recv(999).startswith(b"HTTP/1.1 200")
                client.close()
        assert int(child.communicate(b"\n")[0]) < 100
    assert read_contents(db) == ["x", "x"]


@pytest.mark.parametrize("has_bug", [False, True])
def test_server_ignores_socket_closed_by_shutdown(server, capsys, has_bug):
    closed = socket.socket()
    closed.close()  # socketserver does this if it is interrupted while it starts a client's thread.
    if has_bug:
        server.RequestHandlerClass.setup = lambda handler: 1 / 0
    server.process_request_thread(closed, ("127.0.0.1", 0))
    assert bool(capsys.readouterr().err) == has_bug


def test_server_does_not_share_port_on_windows():
    code = """
        import socket
        with make_server(lambda name: None, token="t", port=0) as server:
            print(server.socket.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR))
    """
    # The standard library must be imported first, because it also depends on `os.name`.
    imitate_windows = "import http.server, json, re, typing; os.name = 'nt'"
    assert run_python(code, before=imitate_windows) == "0"


def test_server_handles_200_concurrent_clients(server, db):
    def post_messages(agent_name):
        for index in range(2):
            body = json.dumps(make_message("A", str(agent_name * 2 + index)))
            assert send_request(server, "POST", f"/channels/{agent_name % 50}", body).status == 201

    run_in_threads(200, post_messages)
    assert sorted(map(int, read_contents(db))) == list(range(400))


def test_server_closes_idle_connections(db):
    with run_server(channels.make_server(db, **ANY_PORT)) as server:
        idle_client = connect_to(server)
        idle_client.sendall(make_request_head("DELETE /channels/c"))
        assert idle_client.recv(999).startswith(b"HTTP/1.1 204")
        assert server.RequestHandlerClass.timeout == 15
        server.RequestHandlerClass.timeout = 0.05
        with connect_to(server) as silent:
            assert silent.recv(1) == b""
    with idle_client:
        assert idle_client.recv(1) == b""


def test_slow_client_receives_complete_response(server, channel):
    channel.post("A", "x" * 12_000_000)
    server.RequestHandlerClass.timeout = 0.5
    with closing(http.client.HTTPConnection("127.0.0.1", server.server_port)) as client:
        client.request("GET", "/channels/default", headers=AUTH)
        response = client.getresponse()
        size = 0
        while chunk := response.read(2**17):
            size += len(chunk)
            time.sleep(0.012)
    assert size > 12_000_000


def test_stalled_handshake_blocks_no_other_client(tls_server, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    with (
        connect_to(tls_server),
        HttpChannel(tls_server.url + "/channels/c", AUTH, timeout=5) as channel,
    ):
        assert channel.messages() == []


def test_server_listens_on_ipv6_without_dns(db, monkeypatch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    monkeypatch.delattr(socket, "getfqdn")
    with run_server(channels.make_server(db, token=TOKEN, host="::1", port=0)) as server:
        with HttpChannel(f"http://[::1]:{server.server_port}/channels/c", AUTH) as channel:
            channel.post("A", "six")
    assert read_contents(db) == ["six"]
