"""Tests for the channels module. They need only pytest, and connect only to loopback.

To check a channel of your own, subclass `ChannelContract` and implement `open_channel`. If it needs
a directory, store pytest's `tmp_path` on `self` in an autouse fixture. To check a running server,
with its token in CHANNELS_TOKEN, use this command. It creates and clears its own conversations:

    CHANNELS_TEST_URL=http://127.0.0.1:8765/channels pytest test_channels.py -k YourServer

In both cases you can delete everything from the Helpers banner down. To learn how a channel works,
read the two short ones under the Reference channels banner.
"""

import asyncio
import contextvars
import copy
import enum
import http.client
import importlib
import io
import json
import os
import pickle
import random
import re
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import typing
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import quote
from urllib.request import Request, urlopen

import pytest

MODULE = "channels"  # Change this if you rename the file or move it into a package.
channels = importlib.import_module(MODULE)

# --- The contract ---

TEXTS = ["", "  padded \n", "a\0b", "a\r\nb\r", "🔋 é 電池", "\ufeffBOM", "007", "'); DROP --"]
TEXTS += ["a\u2028b\x85c\x0cd"]  # `splitlines` treats these as line breaks.
ORDER_ADVICE = "Rule 2: sort by a number that grows with each post. As text, 10 sorts before 2."


class Role(str, enum.Enum):  # noqa: UP042 (a StrEnum's `str()` already returns its value)
    USER = "user"


def make_message(agent_name, content):
    return {"agent_name": agent_name, "content": content}


def get_contents(messages):
    return [message["content"] for message in messages]


def get_pairs(messages):
    return [(message["agent_name"], message["content"]) for message in messages]


def run_in_threads(count, function):
    """Run `function(0)` to `function(count - 1)` concurrently, and return their results."""
    barrier = threading.Barrier(count)

    def run_function(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run_function, range(count)))


@contextmanager
def advise_on_failure(text):
    """Convert any exception in the block to a test failure that starts with `text`."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{text}\n{type(error).__name__}: {error!s:.2000}") from error


def is_raised(error_class, function, *arguments):
    try:
        function(*arguments)
    except error_class:
        return True
    return False


# This is not `autouse`, so that a subclass's autouse fixtures run first, whatever their names.
@pytest.mark.usefixtures("conversations")
class ChannelContract:
    """The rules at the top of channels.py. Each test checks one rule and little else."""

    def open_channel(self, name):
        """Return a new channel on the conversation called `name`."""
        raise NotImplementedError

    @pytest.fixture
    def conversations(self):
        self.name, self.other_name = f"test-{uuid.uuid4().hex}", f"test-{uuid.uuid4().hex}"
        with self.open_channel(self.name) as self.channel:
            with self.open_channel(self.other_name) as self.other:
                yield
        for name in self.name, self.other_name:
            with self.open_channel(name) as channel, suppress(NotImplementedError):
                channel.clear()

    @advise_on_failure("Rule 1: store each post once, even if it equals an earlier one.")
    def test_rule_1_stores_each_post_once(self):
        self.channel.post("A", "same")
        self.channel.post("A", "same")
        assert get_pairs(self.channel.messages()) == [("A", "same")] * 2

    @advise_on_failure(
        "Rule 2: start empty, and return the messages in the order they were posted."
    )
    def test_rule_2_returns_oldest_first(self):
        assert self.channel.messages() == []
        for content in "bca":
            self.channel.post("A", content)
        assert get_contents(self.channel.messages()) == list("bca")

    def test_rule_2_returns_a_long_conversation_completely(self):
        # Many stores have a default page size of 100, 1,000 or 1,024.
        posted = [str(index) for index in range(1100)]
        with advise_on_failure("Rule 2: return every message, with no limit and from every page."):
            for content in posted:
                self.channel.post("A", content)
            contents = get_contents(self.channel.messages())
            assert len(contents) == len(posted)
        with advise_on_failure(ORDER_ADVICE):
            assert contents == posted

    @advise_on_failure("Rule 3: return dicts with the keys agent_name and content, and no others.")
    def test_rule_3_returns_two_keys(self):
        self.channel.post("A", "hello")
        assert self.channel.messages() == [{"agent_name": "A", "content": "hello"}]

    def test_rule_4_preserves_text_and_converts_other_values(self):
        posted = []
        for agent_name, content in [
            *zip(TEXTS, TEXTS, strict=True),
            ("A", "é" * 2**20),
            (7, None),
            (None, {1: 2}),
        ]:
            posted.append((str(agent_name), str(content)))
            fix = "Use UTF-8, strip nothing, and split lines at \\n alone, not with splitlines()."
            if not isinstance(content, str):
                fix = "Pass agent_name and content through str()."
            with advise_on_failure(
                f"Rule 4: {content!r:.40} was not returned as exact text. {fix}"
            ):
                self.channel.post(agent_name, content)
                assert sorted(get_pairs(self.channel.messages())) == sorted(posted)
        with advise_on_failure(
            "Rule 4: use str() only on what is not a str. It gives an Enum's label."
        ):
            self.channel.post(Role.USER, Role.USER)
            assert ("user", "user") in get_pairs(self.channel.messages())

    @advise_on_failure(
        "Rule 5: call .encode() on both texts before you store them. That raises ValueError."
    )
    def test_rule_5_rejects_lone_surrogates(self):
        assert is_raised(ValueError, self.channel.post, "\ud83d", "fine")
        assert is_raised(ValueError, self.channel.post, "A", "\ud83d")
        assert self.channel.messages() == []

    @advise_on_failure("Rule 6: have messages() build a new list of new dicts at each call.")
    def test_rule_6_returns_independent_results(self):
        self.channel.post("A", "kept")
        for _ in range(2):
            result = self.channel.messages()
            result[0]["content"] = "changed"
            result.append(make_message("B", "added"))
        assert get_pairs(self.channel.messages()) == [("A", "kept")]

    @advise_on_failure(
        "Rule 7: keep the messages outside the channel object, under the conversation's name."
    )
    def test_rule_7_isolates_conversations(self):
        with self.open_channel(self.name) as second_channel:
            assert second_channel.messages() == []
            self.channel.post("A", "shared")
            assert get_pairs(second_channel.messages()) == [("A", "shared")]
        assert self.other.messages() == []

    @advise_on_failure(
        "Rule 7: a name can be any string, so escape it before you use it in a path."
    )
    def test_rule_7_accepts_a_slash_in_a_name(self):
        # As a path, this names the other conversation, so a faulty store stays in its directory.
        with self.open_channel(f"{self.name}/../{self.other_name}") as channel:
            channel.post("A", "separate")
            assert get_pairs(channel.messages()) == [("A", "separate")]
            assert self.channel.messages() == self.other.messages() == []
            with suppress(NotImplementedError):
                channel.clear()

    @advise_on_failure("Rule 7: names are case-sensitive, so do not change the case of a name.")
    def test_rule_7_distinguishes_names_by_case(self):
        with self.open_channel(self.name.upper()) as channel:
            self.channel.post("A", "lowercase")
            assert channel.messages() == []

    def test_rule_8_supports_threads_on_one_channel(self):
        def post_messages(agent_name):
            for index in range(10):
                self.channel.post(str(agent_name), str(index))
                assert (str(agent_name), str(index)) in get_pairs(self.channel.messages())

        advice = "Rule 8: hold a lock while you read or write, so that threads do not overlap."
        with advise_on_failure(advice):
            run_in_threads(8, post_messages)
        self.check_concurrent_posts(advice, agent_count=8, post_count=10)

    def test_rule_8_supports_threads_on_several_channels(self):
        def post_messages(agent_name):
            # Pausing at every function call makes the posts overlap, even on one core.
            sys.setprofile(lambda *event: time.sleep(1e-5))
            for index in range(5):
                thread_channels[agent_name].post(str(agent_name), str(index))

        advice = "Rule 8: all channels on a conversation must use the same lock, not one each."
        with advise_on_failure(advice), ExitStack() as stack:
            thread_channels = [stack.enter_context(self.open_channel(self.name)) for _ in range(4)]
            run_in_threads(4, post_messages)
        self.check_concurrent_posts(advice, agent_count=4, post_count=5)

    def check_concurrent_posts(self, advice, agent_count, post_count):
        """Check that each agent's posts are stored once, and then that they are in order."""
        expected = [(str(agent), str(i)) for agent in range(agent_count) for i in range(post_count)]
        with advise_on_failure(advice):
            pairs = get_pairs(self.channel.messages())
            assert sorted(pairs) == sorted(expected)
        with advise_on_failure(ORDER_ADVICE):
            assert sorted(pairs, key=lambda pair: pair[0]) == expected

    @advise_on_failure("Rule 8: hold the lock while you read, or a read can see half of a post.")
    def test_rule_8_supports_large_concurrent_posts(self):
        def post_and_read(agent_name):
            for index in range(10):
                self.channel.post(str(agent_name), content)
                pairs = get_pairs(self.channel.messages())
                # With a named result, pytest does not print megabytes of content on failure.
                is_intact = all(text == content for _, text in pairs)
                assert is_intact
                assert [name for name, _ in pairs].count(str(agent_name)) == index + 1

        content = "x" * 1_000_000
        run_in_threads(4, post_and_read)

    @advise_on_failure(
        "Rule 9: have clear() delete every message of this conversation, and no others."
    )
    def test_rule_9_clears_one_conversation(self):
        self.channel.post("A", "old")
        self.other.post("B", "kept")
        if is_raised(NotImplementedError, self.channel.clear):
            pytest.skip("clear is optional")
        self.channel.post("A", "new")
        assert get_pairs(self.channel.messages()) == [("A", "new")]
        assert get_pairs(self.other.messages()) == [("B", "kept")]

    def test_rule_10_closes_idempotently(self):
        with advise_on_failure("Rule 10: close() must do no harm when it is called twice."):
            with self.open_channel(self.name) as second_channel:
                second_channel.post("A", "kept")
            second_channel.close()
        with advise_on_failure(
            "Rule 10: have close() call super().close(), and have later calls raise."
        ):
            assert is_raised(Exception, second_channel.messages)
            assert is_raised(Exception, second_channel.post, "A", "late")
        with advise_on_failure("Rule 10: close() must leave the messages in the store."):
            assert get_pairs(self.channel.messages()) == [("A", "kept")]

    @advise_on_failure(
        "These come from Channel. Fix any rule that fails first, then check your overrides."
    )
    def test_inherited_methods_use_post_and_messages(self):
        self.channel.post_many(
            make_message(agent_name, agent_name.lower()) for agent_name in "DBAC"
        )
        assert get_contents(self.channel.follow(after=2, timeout=0)) == ["a", "c"]
        assert self.channel.wait("C", after=1, timeout=5) == make_message("C", "c")

    @advise_on_failure(
        "This comes from Channel. Fix any rule that fails first, then check your override."
    )
    def test_fetch_messages_applies_filters(self):
        self.channel.post_many(
            make_message(name, n) for n, name in enumerate(["A", "", "A", "é\n", "A"])
        )
        fetch = self.channel.fetch_messages
        assert set(fetch()[0]) == {"id", "agent_name", "content", "created_at"}
        assert get_contents(fetch()) == get_contents(fetch(limit=10**30)) == list("01234")
        assert get_contents(fetch("A", limit=2)) == ["2", "4"]
        assert get_contents(fetch("") + fetch("é\n")) == ["1", "3"]
        assert fetch(limit=0) == fetch("nobody") == []
        assert is_raised(ValueError, fetch, None, -1)


if os.getenv("CHANNELS_TEST_URL"):

    class TestYourServer(ChannelContract):
        url = os.environ["CHANNELS_TEST_URL"].rstrip("/")
        token = os.getenv("CHANNELS_TOKEN")

        def open_channel(self, name):
            headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
            return channels.HttpChannel(f"{self.url}/{quote(name, safe='')}", headers)


# --- Reference channels ---

# These minimal channels pass `ChannelContract`. They inherit `post_many`, `fetch_messages`,
# `follow`, `afollow` and `wait` from `Channel`. The README lists the failures that only the
# built-in channels prevent.


def convert_to_text(value):
    text = value if isinstance(value, str) else str(value)  # Rule 4
    # Rule 5: `encode` raises a ValueError for a lone surrogate. Decoding gives an Enum's value.
    return text.encode().decode()


class ReferenceSqliteChannel(channels.Channel):
    """The conversation `name` in the SQLite file at `path`."""

    def __init__(self, path, name="default"):
        self.name = name
        # Rule 8: this lock orders the threads of one channel, and SQLite's locks order channels.
        self.lock = threading.Lock()
        # With that lock, any thread may use the connection. It waits 30 s for another writer.
        self.connection = sqlite3.connect(path, timeout=30, check_same_thread=False)
        self.connection.executescript("""
            PRAGMA journal_mode = WAL;  -- Reads can continue during a write.
            PRAGMA synchronous = FULL;  -- Rule 1: each commit is synced to disk.
            CREATE TABLE IF NOT EXISTS messages (
                id INTEGER PRIMARY KEY,
                channel TEXT NOT NULL,
                agent_name TEXT NOT NULL,
                content TEXT NOT NULL,
                created_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
            );
            CREATE INDEX IF NOT EXISTS messages_channel ON messages (channel, id);
        """)

    def post(self, agent_name, content):
        insert = "INSERT INTO messages (channel, agent_name, content) VALUES (?, ?, ?)"
        row = self.name, convert_to_text(agent_name), convert_to_text(content)
        with self.lock, self.connection:  # Rule 1: leaving this block commits the row.
            self.connection.execute(insert, row)

    def messages(self):
        # Rules 2 and 7: select every row of this conversation, in the order of insertion.
        query = "SELECT agent_name, content FROM messages WHERE channel = ? ORDER BY id"
        with self.lock:
            rows = self.connection.execute(query, [self.name]).fetchall()
        # Rules 3 and 6: each call builds new dicts with two keys.
        return [{"agent_name": agent_name, "content": content} for agent_name, content in rows]

    def clear(self):
        with self.lock, self.connection:  # Rule 9: delete only this conversation's rows.
            self.connection.execute("DELETE FROM messages WHERE channel = ?", [self.name])

    def close(self):
        super().close()
        with self.lock:  # Rule 10: a closed connection can be closed again, and other uses raise.
            self.connection.close()


class ReferenceHttpChannel(channels.Channel):
    """The conversation at `url`. The server is responsible for rules 2, 7, 8 and 9.

    `SpecHandler`, in the next section, is a minimal server.
    """

    def __init__(self, url, headers=None, timeout=30):
        self.url = url
        self.headers = {"Content-Type": "application/json", **(headers or {})}
        self.timeout = timeout
        self.is_closed = False

    def send_request(self, method, body=None):
        if self.is_closed:  # Rule 10
            raise RuntimeError("the channel is closed")
        # Rule 8: each request has its own connection, so threads share nothing.
        request = Request(self.url, body, self.headers, method=method)
        with urlopen(request, timeout=self.timeout) as response:  # An error status raises.
            return response.read()

    def post(self, agent_name, content):
        message = {"agent_name": convert_to_text(agent_name), "content": convert_to_text(content)}
        # Rule 1: never retry, because the server may have stored a post whose response was lost.
        self.send_request("POST", json.dumps(message).encode())

    def messages(self):
        # Rules 3 and 6: each call builds new dicts, without any other keys that the server sends.
        return [
            {"agent_name": str(item["agent_name"]), "content": str(item["content"])}
            for item in json.loads(self.send_request("GET"))
        ]

    def clear(self):
        self.send_request("DELETE")

    def close(self):
        super().close()
        self.is_closed = True


# --- Helpers ---

SqliteChannel, HttpChannel = channels.SqliteChannel, channels.HttpChannel
TOKEN = "s3cret-token"
AUTH = {"Authorization": f"Bearer {TOKEN}"}
ANY_PORT = {"token": TOKEN, "port": 0}
MESSAGE = b'{"agent_name": "A", "content": "x"}'
TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"


@pytest.fixture
def db(tmp_path):
    return str(tmp_path / "chat.db")


@pytest.fixture
def channel(db):
    with SqliteChannel(db) as channel:
        yield channel


def execute_sql(path, statement, *values):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def read_contents(path):
    return [content for (content,) in execute_sql(path, "SELECT content FROM messages ORDER BY id")]


def list_files(directory):
    """List a directory, without the -wal and -shm files that Apple's SQLite keeps."""
    return [name for name in os.listdir(directory) if not name.endswith(("-wal", "-shm"))]


@contextmanager
def run_server(server):
    server.url = f"http://127.0.0.1:{server.server_port}"
    thread = threading.Thread(target=server.serve_forever, args=(0.005,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class SpecHandler(BaseHTTPRequestHandler):
    """The spec's server: HTTP/1.0, in memory, keyed by raw path, with the default backlog."""

    def handle_request(self):
        conversations = self.server.conversations
        if self.command == "GET":
            status, body = 200, json.dumps(conversations.get(self.path, [])).encode()
        elif self.command == "POST":
            status, body = 201, self.rfile.read(int(self.headers["Content-Length"]))
            sent = json.loads(body)
            conversations.setdefault(self.path, []).append(
                make_message(sent["agent_name"], sent["content"])
            )
        else:
            status, body = 204, b""
            conversations.pop(self.path, None)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_DELETE = handle_request

    def log_message(self, *args):
        pass


def make_spec_server(handler=SpecHandler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.conversations = {}
    return server


@pytest.fixture
def spec_server():
    with run_server(make_spec_server()) as server:
        yield server


@pytest.fixture
def server(db):
    with run_server(channels.make_server(db, **ANY_PORT)) as server:
        yield server


@pytest.fixture
def unreachable_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name == "CHANNELS_TOKEN":
            monkeypatch.delenv(name)


class ListChannel(channels.Channel):
    """A minimal subclass, which stores its messages in the list `rows`."""

    def __init__(self, rows):
        self.rows = rows

    def post(self, agent_name, content):
        self.rows.append(make_message(agent_name, content))

    def messages(self):
        return self.rows


def reject_content(channel, text):
    channel.conn.execute(
        f"CREATE TRIGGER reject_content BEFORE INSERT ON messages WHEN NEW.content = '{text}' "
        "BEGIN SELECT RAISE(ABORT, 'rejected'); END"
    )


def capture_http_error(url, call="messages", headers=None, timeout=5):
    with HttpChannel(url, headers, timeout) as channel, pytest.raises(channels.HTTPError) as caught:
        if call == "post":
            channel.post("A", "x")
        else:
            getattr(channel, call)()
    return caught.value


def send_request(server, method="GET", path="/channels/default", body=None, headers=AUTH):
    with closing(http.client.HTTPConnection("127.0.0.1", server.server_port, timeout=5)) as client:
        client.request(method, path, body, headers)
        response = client.getresponse()
        response.body = response.read()
    return response


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """A function that runs a command in an empty directory, and returns stderr or else stdout."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, stdin=b"", status=0, note_count=0):
        with io.TextIOWrapper(io.BytesIO(stdin)) as file:
            monkeypatch.setattr(sys, "stdin", file)
            actual_status = channels.main(list(arguments))
        output, errors = capsys.readouterr()
        # An error is one line. A successful import also prints a one-line report.
        line_count = 1 if status else note_count + (arguments[0] == "import")
        assert (actual_status, len(errors.splitlines())) == (status, line_count), errors
        return errors or output

    return run_command


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def encode_transcript(items):
    return json.dumps(list(items)).encode()


def remove_timestamps(output):
    return re.sub(rf":  {TIMESTAMP_PATTERN}", ":", output)


async def collect_messages(messages):
    return [message async for message in messages]


# --- The built-in channels ---


class BuiltInContract(ChannelContract):
    """The behaviour that the built-in channels add to the contract."""

    @pytest.fixture
    def conversations(self, request):
        self.fixture = request.getfixturevalue
        self.name, self.other_name = "one", "two"
        with self.open_channel("one") as self.channel, self.open_channel("two") as self.other:
            yield

    @pytest.mark.parametrize(
        "invalid, name",
        [(item, "messages[1]") for item in ({"content": "x"}, "text", None)]
        + [(make_message("A", "\ud83d"), "content"), (make_message("\ud83d", "x"), "agent_name")],
    )
    def test_post_many_validates_every_item_first(self, invalid, name):
        with pytest.raises(ValueError, match=re.escape(name)):
            self.channel.post_many([make_message("A", "fine"), invalid])
        assert self.channel.messages() == []

    def test_filters_convert_agent_name_like_post(self):
        for agent_name in Role.USER, uuid.uuid4():
            self.channel.post_many([make_message(agent_name, Role.USER)])
            (message,) = self.channel.fetch_messages(agent_name)
            assert type(message["agent_name"]) is type(message["content"]) is str
            assert self.channel.wait(agent_name, after=0, timeout=0)["content"] == "user"

    def test_copy_opens_the_same_conversation(self):
        for copy_channel in copy.deepcopy, lambda channel: pickle.loads(pickle.dumps(channel)):
            with copy_channel(self.channel) as second_channel:
                second_channel.post("A", "copied")
        assert self.channel.messages() == [make_message("A", "copied")] * 2

    @pytest.mark.parametrize(
        "case", ["abc a", "abc ab", "abc ax", "abc b", "abc xyzw", "abcdefghijkl xyz"]
    )
    def test_follow_yields_every_message_after_clear(self, case):
        before, again = case.split()
        self.channel.post_many(make_message("A", content) for content in before)
        following = self.channel.follow(after=len(before), timeout=0)
        self.channel.clear()
        self.channel.post_many(make_message("A", content) for content in again)
        assert get_contents(following) == list(again)

    def test_inherited_methods_use_overrides(self):
        class Redacting(type(self.channel)):
            def post(self, agent_name, content):
                super().post(agent_name, content.replace("secret", "***"))

            def messages(self):
                return [
                    make_message("A", text.upper()) for text in get_contents(super().messages())
                ]

        self.channel.__class__ = Redacting
        self.channel.post_many([make_message("A", "a secret")])
        assert get_contents(self.channel.follow(timeout=0)) == ["A ***"]
        assert get_contents(self.channel.fetch_messages("A", 1)) == ["A ***"]
        assert self.channel.wait("A", after=0, timeout=0) == make_message("A", "A ***")

    @pytest.mark.parametrize("autospec", [False, True])
    def test_inherited_methods_use_class_patches(self, autospec):
        patch = partial(mock.patch.object, type(self.channel), autospec=autospec or None)
        self.channel.post("A", "stored")
        with patch("post") as post, patch("messages", return_value=[make_message("A", "patched")]):
            self.channel.post_many([make_message("A", "x")])
            assert get_contents(self.channel.follow(timeout=0)) == ["patched"]
            assert get_contents(self.channel.fetch_messages()) == ["patched"]
        assert post.call_count == 1
        assert get_contents(self.channel.messages()) == ["stored"]

    def test_override_keeps_ids_if_it_changes_nothing(self):
        class Censoring(type(self.channel)):
            def messages(self):
                return [each for each in super().messages() if each["content"] != "secret"]

        self.channel.post_many(
            [make_message("A", "one"), make_message("B", "two"), make_message("A", "three")]
        )
        all_rows = self.channel.fetch_messages()
        self.channel.__class__ = Censoring
        assert self.channel.fetch_messages() == all_rows
        assert self.channel.fetch_messages("A", 1) == all_rows[2:]
        self.channel.post("A", "secret")
        assert self.channel.fetch_messages("A", 1) == [
            {"id": None, **make_message("A", "three"), "created_at": None}
        ]

    def test_override_raises_if_it_is_circular(self):
        class Circular(type(self.channel)):
            def post(self, agent_name, content):
                self.post_many([make_message(agent_name, content)])

            def messages(self):
                return [make_message(*pair) for pair in get_pairs(self.fetch_messages(limit=20))]

        self.channel.__class__ = Circular
        for read in self.channel.messages, self.channel.fetch_messages, self.channel.follow:
            with pytest.raises(RecursionError):
                read()
        with pytest.raises(RecursionError):
            self.channel.post("A", "x")

    def test_override_of_post_may_call_post_many(self):
        class Splitting(type(self.channel)):
            def post(self, agent_name, content):
                if " " in content:
                    return self.post_many(
                        make_message(agent_name, word) for word in content.split(" ", 1)
                    )
                super().post(agent_name, content)

        self.channel.__class__ = Splitting
        self.channel.post_many([make_message("A", " ".join("x" * 20))])
        assert get_contents(self.channel.messages()) == ["x"] * 20

    def test_wrapper_may_borrow_methods(self):
        wrapper = ListChannel([])
        wrapper.post, wrapper.messages = self.channel.post, self.channel.messages
        wrapper.post_many([make_message("A", "x")])
        assert get_contents(wrapper.fetch_messages()) == ["x"]

    def test_close_ends_follow_and_wait(self):
        with ThreadPoolExecutor() as pool:
            following = pool.submit(list, self.channel.follow(timeout=10))
            waiting = pool.submit(self.channel.wait, "A", after=0, timeout=10)
            time.sleep(0.15)
            self.channel.close()
            assert following.result(5) == []
            assert "closed" in str(waiting.exception(5))

    def test_methods_raise_after_close(self):
        self.channel.post("A", "x")
        with self.channel:
            following, async_follower = self.channel.follow(), self.channel.afollow()
        for function in (
            self.channel.fetch_messages,
            lambda: next(following),
            lambda: asyncio.run(collect_messages(async_follower)),
        ):
            with pytest.raises((sqlite3.ProgrammingError, RuntimeError), match="closed"):
                function()

    def test_subclass_may_use_common_private_names(self):
        for name in "_closed", "_rows", "_handle", "_mode":
            setattr(self.channel, name, "subclass value")
        self.channel.post("A", "x")
        assert get_contents(self.channel.follow(timeout=0)) == ["x"]

    @pytest.mark.parametrize("tasks", ["abcd", "aaaa"])
    @pytest.mark.parametrize("call", ["wait", "follow"])
    def test_follower_receives_each_task_across_clears(self, call, tasks):
        def run_worker():
            following = self.channel.follow(after=2, timeout=5) if call == "follow" else None
            for _ in tasks:
                is_waiting.set()
                if following:
                    task = next(each for each in following if each["agent_name"] == "Manager")
                else:
                    task = self.channel.wait("Manager", after=2, timeout=5)
                self.channel.post("Worker", task["content"].upper())

        is_waiting = threading.Event()
        self.channel.post_many([make_message("Manager", "a"), make_message("Worker", "A")])
        with self.open_channel(self.name) as manager, ThreadPoolExecutor() as pool:
            worker = pool.submit(run_worker)
            for task in tasks:
                assert is_waiting.wait(5)
                is_waiting.clear()
                time.sleep(0.05)  # A clear before the worker's first read would outdate `after`.
                manager.clear()
                manager.post("Manager", task)
                assert manager.wait("Worker", after=1, timeout=5)["content"] == task.upper()
            worker.result()

    def test_channel_matches_list_model(self):
        rng = random.Random(1)
        expected = []
        for _ in range(200):
            batch = [make_message(rng.choice("AB"), rng.choice(TEXTS)) for _ in range(2)]
            action = rng.random()
            if action < 0.5:
                self.channel.post(**batch[0])
                expected.append(batch[0])
            elif action < 0.7:
                self.channel.post_many(batch)
                expected += batch
            elif action < 0.75:
                self.channel.clear()
                expected = []
            else:
                assert self.channel.messages() == expected
        assert self.channel.messages() == expected


class TestSqliteChannel(BuiltInContract):
    def open_channel(self, name):
        return SqliteChannel(self.fixture("db"), name)


class TestHttpChannel(BuiltInContract):
    def open_channel(self, name):
        return HttpChannel(f"{self.fixture('spec_server').url}/{quote(name, safe='')}")


class TestBuiltInServer(BuiltInContract):
    def open_channel(self, name):
        return HttpChannel(f"{self.fixture('server').url}/channels/{quote(name, safe='')}", AUTH)


class TestReferenceSqliteChannel(ChannelContract):
    @pytest.fixture(autouse=True)
    def database(self, db):
        self.path = db

    def open_channel(self, name):
        return ReferenceSqliteChannel(self.path, name)


class TestReferenceHttpChannel(ChannelContract):
    @pytest.fixture(autouse=True)
    def built_in_server(self, server):
        self.url = server.url  # The spec's server has a backlog of five, too few for rule 8.

    def open_channel(self, name):
        return ReferenceHttpChannel(f"{self.url}/channels/{quote(name, safe='')}", AUTH)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("backend", ["file", "server"])
def test_built_in_channel_agrees_with_reference(request, db, backend, seed):
    def open_channels(name):
        if backend == "file":
            return ReferenceSqliteChannel(db, name), SqliteChannel(db, name)
        url = f"{request.getfixturevalue('server').url}/channels/{name}"
        return ReferenceHttpChannel(url, AUTH), HttpChannel(url, AUTH)

    rng = random.Random(seed)
    agent_names = ["A", "a", "", Role.USER, 7]
    with ExitStack() as stack:
        conversations = [list(map(stack.enter_context, open_channels(name))) for name in "ab"]
        for _ in range(200):
            reference, built_in = rng.choice(conversations)
            # Most writes are the built-in channel's, because any other one empties its cache.
            writer = reference if rng.random() < 0.25 else built_in
            action = rng.random()
            if action < 0.5:
                writer.post(rng.choice(agent_names), rng.choice([*TEXTS, Role.USER, None]))
            elif action < 0.53:
                writer.clear()
            else:
                filters = rng.choice([None, *agent_names]), rng.choice([None, 0, 1, 3, 100])
                expected = get_pairs(reference.fetch_messages(*filters))
                assert get_pairs(built_in.fetch_messages(*filters)) == expected
                assert built_in.messages() == reference.messages()


def test_repr_shows_location_without_secrets(channel, db):
    assert str(channel) == f"SqliteChannel({db!r}, name='default')"
    with HttpChannel("http://me:secret@127.0.0.1:81/channels/c?key=secret", AUTH) as remote:
        assert str(remote) == "HttpChannel('http://127.0.0.1:81/channels/c')"


@pytest.mark.parametrize("name", channels.__all__)
def test_public_annotations_are_evaluable(name):
    public = getattr(channels, name)
    members = [public]
    for key in vars(public):
        if not key.startswith("_") or key in ("__init__", "__enter__", "__exit__"):
            member = getattr(public, key)
            members.append(getattr(member, "fget", member))
    for member in filter(callable, members):
        assert set(typing.get_type_hints(member)) >= set(getattr(member, "__annotations__", ()))


def test_clear_is_optional():
    with pytest.raises(NotImplementedError, match="ListChannel"):
        ListChannel([]).clear()


def test_schema_matches_the_spec(channel, db):
    assert (channel.path, channel.name) == (db, "default")
    assert execute_sql(db, "SELECT type, name FROM sqlite_master") == [
        ("table", "messages"),
        ("index", "messages_channel"),
    ]
    assert [column[1:] for column in execute_sql(db, "PRAGMA table_info(messages)")] == [
        ("id", "INTEGER", 0, None, 1),
        ("channel", "TEXT", 1, None, 0),
        ("agent_name", "TEXT", 1, None, 0),
        ("content", "TEXT", 1, None, 0),
        ("created_at", "TEXT", 1, "CURRENT_TIMESTAMP", 0),
    ]
    index_columns = execute_sql(db, "PRAGMA index_info(messages_channel)")
    assert [column[2] for column in index_columns] == ["channel", "id"]
    assert execute_sql(db, "PRAGMA journal_mode") == [("wal",)]


def test_fetch_messages_returns_ids_and_timestamps(channel):
    channel.post("A", "x")
    (first,) = channel.fetch_messages()
    assert re.fullmatch(TIMESTAMP_PATTERN, first.pop("created_at"))
    assert first == {"id": 1, **make_message("A", "x")}
    assert ListChannel([make_message("A", "x")]).fetch_messages() == [
        {"id": None, **make_message("A", "x"), "created_at": None}
    ]


def test_override_that_reads_conn_keeps_ids_if_it_changes_nothing(channel, db):
    class WithSql(SqliteChannel):
        def messages(self):
            latest = "SELECT agent_name, content FROM messages ORDER BY id DESC LIMIT 2"
            return [make_message(*pair) for pair in self.conn.execute(latest).fetchall()[::-1]]

    with WithSql(db) as own:
        channel.post_many([make_message("A", "x")] * 2)
        assert own.fetch_messages() == channel.fetch_messages()
        channel.post("A", "x")
        assert [message["id"] for message in own.fetch_messages()] == [None, None]


def test_name_is_converted_to_text(db):
    name = uuid.uuid4()
    for value in name, Role.USER:
        with SqliteChannel(db, value) as channel:
            channel.post("A", "x")
    assert SqliteChannel.list_conversations(db) == [str(name), "user"]
    with pytest.raises(ValueError, match="^name "):
        SqliteChannel(db, "\ud83d")


def test_name_cannot_be_none(db):
    with pytest.raises(TypeError, match="name"):
        SqliteChannel(db, None)
    assert not os.path.exists(db)


def test_path_may_be_bytes(db):
    with SqliteChannel(os.fsencode(db)) as channel:
        channel.post("A", "x")
        channel.backup(os.fsencode(db + ".é"))
    assert channel.path == db
    assert SqliteChannel.list_conversations(os.fsencode(db + ".é")) == ["default"]


def test_memory_channel_can_be_copied_but_not_pickled():
    with SqliteChannel(":memory:") as channel, copy.deepcopy(channel) as second_channel:
        second_channel.post("A", "shared")
        assert get_contents(channel.messages()) == ["shared"]
        with pytest.raises(TypeError, match=":memory:"):
            pickle.dumps(channel)


def test_list_conversations_orders_by_first_message(db):
    assert SqliteChannel.list_conversations(db) == []
    assert not os.path.exists(db)
    execute_sql(db, "CREATE TABLE other (x)")
    assert SqliteChannel.list_conversations(db) == []
    names = random.Random(2).choices(TEXTS, k=30)
    for name in names:
        with SqliteChannel(db, name) as channel:
            channel.post("A", "x")
    assert SqliteChannel.list_conversations(db) == list(dict.fromkeys(names))


def test_path_is_literal_and_named_in_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, expected in ("no/chat.db", "chat.db.*directory"), ("", tmp_path.name):
        with pytest.raises(sqlite3.OperationalError, match=f"^unable to open database.*{expected}"):
            SqliteChannel(path)
    with pytest.raises(ValueError, match="file:"):
        SqliteChannel("file::memory:?cache=shared")
    with SqliteChannel(":memory:") as one, SqliteChannel(":memory:") as two:
        one.post("A", "private")
        assert two.messages() == []
        assert os.listdir() == []
    with SqliteChannel(Path("50% #1 é.db")) as channel:
        channel.post("A", "odd name")
    assert list_files(tmp_path) == ["50% #1 é.db"]


def test_post_many_is_one_transaction(channel):
    reject_content(channel, "bad")
    with pytest.raises(sqlite3.IntegrityError):
        channel.post_many([make_message("A", "good"), make_message("A", "bad")])
    channel.post("A", "later")
    assert get_contents(channel.messages()) == ["later"]


@pytest.mark.parametrize("in_memory", [False, True])
def test_conn_has_its_own_settings(db, in_memory):
    with SqliteChannel(":memory:" if in_memory else db) as channel:
        channel.post_many([make_message("A", "é")] * 3)
        open_cursor = channel.conn.execute("SELECT content FROM messages")
        assert open_cursor.fetchone() == ("é",)
        assert channel.conn is channel.conn
        channel.post("A", "é")
        open_cursor.close()
        channel.conn.row_factory = lambda cursor, values: dict.fromkeys(cursor.description)
        channel.conn.text_factory = bytes
        assert channel.messages() == [make_message("A", "é")] * 4
        with channel.conn:
            channel.conn.execute("DELETE FROM messages WHERE id > 1")
        assert channel.messages() == [make_message("A", "é")]


def test_messages_shows_only_committed_changes(channel):
    channel.post("A", "first")
    assert get_contents(channel.messages()) == ["first"]
    channel.conn.execute("UPDATE messages SET content = 'edited'")
    assert get_contents(channel.messages()) == ["first"]
    channel.conn.commit()
    assert get_contents(channel.messages()) == ["edited"]
    with SqliteChannel(":memory:") as saved:
        saved.post("A", "restored")
        saved.conn.backup(channel.conn)
    assert get_contents(channel.messages()) == ["restored"]


def test_backup_is_consistent_during_writes(channel, db):
    with SqliteChannel(db, "other") as other:
        other.post("B", "other")

    def post_or_back_up(index):
        for step in range(20):
            if index:
                channel.post_many([make_message("A", "one"), make_message("A", "two")])
            elif step % 5 == 0:
                channel.backup(f"{db}.{step}")

    run_in_threads(3, post_or_back_up)
    for step in range(0, 20, 5):
        copied = read_contents(f"{db}.{step}")
        assert copied == ["other"] + ["one", "two"] * (len(copied) // 2)


def test_backup_never_overwrites(tmp_path):
    copy = str(tmp_path / "copy.db")
    with SqliteChannel(":memory:") as channel:
        channel.post("A", "first")
        channel.backup(copy)
        channel.post("A", "second")
        with pytest.raises(FileExistsError):
            channel.backup(copy)
    with pytest.raises(sqlite3.ProgrammingError):
        channel.backup(copy + ".late")
    with SqliteChannel(copy) as restored:
        restored.post("A", "third")
    assert read_contents(copy) == ["first", "third"]
    assert list_files(tmp_path) == ["copy.db"]


@pytest.mark.parametrize(
    "path, expected",
    [
        ("/q3 review/é", "/q3%20review/%C3%A9"),
        ("/a%2Fb?x=y z", "/a%2Fb?x=y%20z"),
        ("", "/"),
        ("/why?", "/why?"),
    ],
)
def test_url_is_percent_encoded(spec_server, path, expected):
    with HttpChannel(spec_server.url + path) as channel:
        channel.post("A", "x")
    assert list(spec_server.conversations) == [expected]


@pytest.mark.parametrize("name, escape", [("issue#12", "%23"), ("a#", "%23"), ("a\tb", "%09")])
def test_url_rejects_characters_that_would_be_dropped(name, escape):
    with pytest.raises(ValueError, match=escape):
        HttpChannel(f"http://127.0.0.1/channels/{name}")


@pytest.mark.parametrize(
    "url", ["file:///c", "ftp://h/c", "h/c", "http:///c", "http://h:x", "http://a b", "http://faß"]
)
def test_url_is_validated_immediately(url):
    with pytest.raises(ValueError, match="URL"):
        HttpChannel(url)


def test_request_failure_raises_http_error(server, unreachable_url):
    rejected = capture_http_error(server.url + "/channels/c", "post")
    assert isinstance(rejected, channels.HTTPStatusError)
    assert rejected.response.status_code == 401
    assert isinstance(capture_http_error(unreachable_url, timeout=30), channels.ConnectError)


def test_follow_restarts_its_timeout_after_each_message():
    channel = ListChannel([make_message("A", "skipped"), make_message("A", "0")])
    received = []
    for message in channel.follow(after=1, timeout=0.3):
        received.append(message.pop("content"))
        if len(received) < 3:
            time.sleep(0.2)
            threading.Timer(0.02, channel.post, ["A", str(len(received))]).start()
    assert received == list("012")


def test_wait_skips_old_messages_and_other_agents():
    channel = ListChannel([make_message("A", "old")])
    new_messages = [make_message("B", "noise"), make_message("A", "new")]
    threading.Timer(0.05, channel.post_many, [new_messages]).start()
    assert channel.wait("A", after=1, timeout=5) == make_message("A", "new")


def test_afollow_reads_in_a_thread_with_task_context():
    user = contextvars.ContextVar("user")
    readers = set()

    class Watched(ListChannel):
        def messages(self):
            readers.add((threading.current_thread() is threading.main_thread(), user.get()))
            return self.rows

    async def main():
        user.set("me")
        asyncio.get_running_loop().call_later(0.02, channel.post, "A", "new")
        return await collect_messages(channel.afollow(after=1, timeout=0.2))

    channel = Watched([make_message("A", "skipped"), make_message("A", "old")])
    assert get_contents(asyncio.run(main())) == ["old", "new"]
    assert readers == {(False, "me")}


# --- The server ---


@pytest.mark.parametrize("token", ["", " \n", None, "é"])
def test_make_server_requires_a_token(db, token):
    with pytest.raises(ValueError, match="token"):
        channels.make_server(db, token=token, port=0)
    assert not os.path.exists(db)


@pytest.mark.parametrize(
    "path", ["q3%20review/%C3%A9", "q3%20review%2F%C3%A9/", "q3%20review/%c3%a9"]
)
def test_server_decodes_conversation_name(server, db, path):
    assert send_request(server, "POST", "/channels/" + path, MESSAGE).status == 201
    with SqliteChannel(db, "q3 review/é") as channel:
        assert channel.messages() == [make_message("A", "x")]


def test_server_supports_conditional_get(server, channel):
    channel.post("A", "one")
    conditional_headers = {**AUTH, "If-None-Match": "W/" + send_request(server).headers["ETag"]}
    assert send_request(server, headers=conditional_headers).status == 304
    channel.post("A", "two")
    delta = send_request(server, headers={**conditional_headers, "A-IM": "feed"})
    plain = send_request(server, headers=conditional_headers)
    assert (delta.status, json.loads(delta.body)) == (226, [make_message("A", "two")])
    assert (plain.status, get_contents(json.loads(plain.body))) == (200, ["one", "two"])


@pytest.mark.parametrize("path", ["/channels", "/channels/c"])
def test_server_forbids_caching(server, path):
    assert send_request(server, path=path).headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize("in_memory", [False, True])
def test_list_conversations_works_over_http(db, in_memory):
    names = ["z", "q3 review/é?", "a\n"]
    with run_server(channels.make_server(":memory:" if in_memory else db, **ANY_PORT)) as server:
        url = server.url + "/channels"
        assert HttpChannel.list_conversations(url, AUTH) == []
        # The URL of the list is not a conversation.
        assert capture_http_error(url, headers=AUTH).response.status_code == 404
        for name in names:
            with HttpChannel(f"{url}/{quote(name, safe='')}", AUTH) as channel:
                channel.post("A", "x")
        assert HttpChannel.list_conversations(url + "/", AUTH) == names
        assert json.loads(send_request(server, path="/channels").body) == {"conversations": names}
        assert send_request(server, "DELETE", "/channels").status == 404
        with pytest.raises(channels.HTTPStatusError, match="401"):
            HttpChannel.list_conversations(url)
        with pytest.raises(channels.HTTPError, match="/channels"):
            HttpChannel.list_conversations(url + "/unused", AUTH)


def test_list_conversations_raises_if_server_lacks_listing(spec_server, cli, monkeypatch):
    monkeypatch.setenv("CHANNELS_TOKEN", TOKEN)
    with pytest.raises(channels.HTTPError, match="/channels"):
        HttpChannel.list_conversations(spec_server.url + "/channels")
    with run_server(channels.make_server(lambda name: ListChannel([]), **ANY_PORT)) as server:
        with pytest.raises(channels.HTTPStatusError, match="501 .* function"):
            HttpChannel.list_conversations(server.url + "/channels", AUTH)
        assert "function" in cli("list", server.url + "/channels", status=1)


def test_server_stores_json_values_as_json(server, db):
    send_request(server, "POST", body=json.dumps(make_message(7, {"ok": True, "é": None})))
    assert execute_sql(db, "SELECT agent_name, content FROM messages") == [
        ("7", '{"ok": true, "é": null}')
    ]


def test_server_accepts_any_channel_as_store(capsys):
    rows, opened = [], []

    def open_channel(name):
        opened.append(ListChannel(rows))
        return opened[-1]

    with run_server(channels.make_server(open_channel, **ANY_PORT)) as server:
        assert send_request(server, "POST", body=MESSAGE).status == 201
        assert send_request(server, "DELETE").status == 405
        opened[0].rows = None
        failed = send_request(server, "POST", body=MESSAGE)
        assert (failed.status, failed.body) == (500, b'{"error": "storage failed: AttributeError"}')
        assert json.loads(send_request(server).body) == [make_message("A", "x")]
    assert len(opened) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


# --- The command line ---


@pytest.mark.parametrize("backend", ["file", "url"])
def test_commands_post_read_and_clear(cli, request, monkeypatch, backend):
    monkeypatch.setenv("CHANNELS_TOKEN", TOKEN + "\n")
    if backend == "file":
        target = "own.db"
    else:
        target = request.getfixturevalue("server").url + "/channels/c"
    cli("post", target, "A", "one")
    cli("post", target, "B", stdin="\ufeffé\r\ntwo\n".encode())
    cli("post", target, "A", "--", "--three")
    output = remove_timestamps(cli("read", target))
    assert output == "A:\n    one\n\nB:\n    é\n    two\n\nA:\n    --three\n\n"
    exported = parse_json_lines(cli("read", target, "--json"))
    assert get_contents(exported) == ["one", "é\r\ntwo\n", "--three"]
    filtered_output = remove_timestamps(cli("read", target, "--agent", "B", "--last", "1"))
    assert filtered_output == "B:\n    é\n    two\n\n"
    assert cli("read", target, "--last", "0") == cli("clear", target) == cli("read", target) == ""


def test_list_command_accepts_a_url(cli, server, db, monkeypatch):
    monkeypatch.setenv("CHANNELS_TOKEN", TOKEN)
    cli("post", db, "A", "x", "--name", "z\x1b")
    assert cli("list", server.url + "/channels") == "z\\x1b\n"
    assert "/channels" in cli("list", server.url, status=1)


def test_lone_dash_needs_escaping(cli):
    for arguments in ["post", "a.db", "A", "-"], ["post", "-", "A", "x"], ["backup", "a.db", "-"]:
        assert "lone -" in cli(*arguments, stdin=b"plan", status=2)
        assert os.listdir() == []
    cli("post", "a.db", "A", "--", "-")
    cli("import", "a.db", "-", stdin=MESSAGE)
    assert read_contents("a.db") == ["-", "x"]


def test_target_may_be_directory_that_resembles_a_host(cli):
    os.makedirs("data/channels")
    cli("post", "data/channels/a.db", "A", "x")
    assert read_contents("data/channels/a.db") == ["x"]


def test_commands_handle_names_and_backups(cli):
    cli("post", "a.db", "A", "--name", "z\x1b", "one")
    cli("post", "a.db", "A", "")
    cli("backup", "a.db", "b.db")
    before = Path("b.db").read_bytes()
    assert cli("list", "b.db") == "z\\x1b\ndefault\n"
    assert remove_timestamps(cli("read", "b.db", "--name", "z\x1b")) == "A:\n    one\n\n"
    assert "b.db" in cli("backup", "a.db", "b.db", status=1)
    assert Path("b.db").read_bytes() == before


@pytest.mark.parametrize(
    "command", ["read no.db", "clear no.db", "list no.db", "backup no.db b.db"]
)
def test_commands_do_not_create_a_missing_file(cli, command):
    assert "no.db" in cli(*command.split(), status=1)
    assert os.listdir() == []


@pytest.mark.parametrize(
    "command, status, cause",
    [
        ("", 2, "COMMAND"),
        ("post a.db", 2, "agent"),
        ("post a.db Zinc-is-cheap.", 2, "text"),
        ("post a.db A x --n q3", 2, "--n"),
        ("post a.db --name -- -x A hi", 2, "--name"),
        ("read a.db --last -1", 2, "--last"),
        ("read localhost:8765/channels/x", 2, "http://"),
        ("post localhost:8765 A x", 2, "http://"),
        ("list chat.invalid/channels", 2, "http://"),
        ("clear [::1]:8765/channels/x", 2, "http://"),
        ("backup {url}/channels/c b.db", 2, "URL"),
        ("read {url}/channels/c --all", 2, "--all"),
        ("read a.db --all --follow", 2, "--follow"),
        ("read {url}/channels/c --name c", 2, "--name"),
        ("post a.db A \udcff", 1, "content"),
        ("post no/a.db A x", 1, "a.db"),
        ("read ftp://127.0.0.1/c", 1, "http://"),
        ("read {url}/channels/bob@corp.invalid", 1, "/channels/bob@corp.invalid'"),
        ("read {url}/channels/c", 1, "CHANNELS_TOKEN"),
        ("serve a.db --port 0 --certfile no.pem", 1, "no.pem"),
    ],
)
def test_error_is_one_line_that_names_the_cause(cli, server, command, status, cause):
    assert cause in cli(*command.format(url=server.url).split(), status=status)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["lines", "crlf", "list", "indented"])
def test_import_accepts_encodings_and_layouts(cli, encoding, form):
    rows = [make_message(text, text) for text in [*TEXTS, "\u2028\x85"]]
    lines = [json.dumps(message, ensure_ascii=False) for message in rows]
    text = {
        "lines": "\n".join(lines),
        "crlf": "\r\n" + "\r\n \r\n".join(lines) + "\r\n\r\n",
        "indented": "\n".join(json.dumps(message, indent=2) for message in rows),
        "list": "\r\n" + json.dumps(rows, indent=2),
    }[form]
    Path("saved").write_bytes(text.encode(encoding))
    cli("import", "a.db", "--name", "c", "saved")
    cli("import", "b.db", stdin=cli("read", "a.db", "--name", "c", "--json").encode())
    with SqliteChannel("b.db", "c") as channel:
        assert channel.messages() == rows


@pytest.mark.parametrize(
    "data, position",
    [
        (MESSAGE + b"\n\n{oops\n", "line 3"),
        (MESSAGE + b'\r\n{"content": "x"}', "line 2"),
        (MESSAGE + b"\n\xff", "line 2"),
        (b"[%s,\n7]" % MESSAGE, "item 2"),
        (b"[%s,\n\noops]" % MESSAGE, "line 3"),
        (MESSAGE + b'\n{"agent_name": "A", "content": "\xff"}', "line 2: content"),
        (
            MESSAGE + b'\n{"role": "assistant", "content": null}',
            "line 2: content is null",
        ),
        (
            json.dumps({"messages": [make_message("A", "x")]}, indent=2).encode(),
            "['messages']",
        ),
        (
            json.dumps({"name": "chat", "log": [make_message("A", "x")]}).encode(),
            "['name', 'log']",
        ),
        (b'{"role": "user", "parts": [{}]}', "['role', 'parts']"),
        (b"SQLite format 3\0\x10\xff", "standard input is a SQLite database"),
        (
            b'{"from": "A", "value": "x"}',
            "name or role",
        ),
        (b"[%s," % MESSAGE, "truncated"),
    ],
)
def test_import_names_invalid_line_and_stores_nothing(cli, data, position):
    assert position in cli("import", "a.db", stdin=data, status=1)
    assert os.listdir() == []


def test_import_accepts_chat_api_transcripts(cli):
    calls = [{"function": {"name": "price"}}]
    transcript = [
        {"role": "user", "content": [{"ok": True}], "session_id": 7},
        {"role": "assistant", "name": "Writer", "content": 0, "channel": None},
        {"role": "user", "agent_name": "", "content": "x", "tool_calls": []},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "assistant", "content": "Asking.", "tool_calls": calls},
    ]
    note = cli("import", "a.db", stdin=json.dumps(transcript).encode(), note_count=1)
    assert note.endswith(": role, session_id\n")
    assert execute_sql("a.db", "SELECT channel, agent_name, content FROM messages") == [
        ("default", "user", '[{"ok": true}]'),
        ("default", "Writer", "0"),
        ("default", "", "x"),
        ("default", "assistant", json.dumps({"content": None, "tool_calls": calls})),
        ("default", "assistant", json.dumps({"content": "Asking.", "tool_calls": calls})),
    ]


@pytest.mark.parametrize("key", ["created_at", "timestamp"])
def test_import_converts_timestamps_to_utc(cli, key):
    timestamps = [1700000000, 1700000000.5, 1700000000123, "2023-11-14T22:13:20.123Z"]
    timestamps += ["2023-11-14 22:13:20,123", "2023-11-14 22:13:20 UTC"]
    timestamps += [f"2023-11-15T00:13:20{offset}" for offset in ("+02:00", "+0200", ".5+02")]
    timestamps += ["2023/11/14 22:13:20", "14 Nov 2023 22:13:20", "20231114T221320Z"]
    timestamps += ["Tue, 14 November 2023 16:43:20 -0530", "1700000000123456789"]
    expected = dict.fromkeys(timestamps, "2023-11-14 22:13:20")
    for raw_timestamp in (
        "2024/01/31 10:00",
        "31 Jan 2024 10:00",
        "20240131T1000",
        "2024-1-31 10:00 GMT",
    ):
        expected[raw_timestamp] = "2024-01-31 10:00:00"
    expected["2024-01-31"] = "2024-01-31 00:00:00"
    items = [{**make_message("A", "x"), key: timestamp} for timestamp in expected]
    cli("import", "a.db", stdin=encode_transcript(items))
    rows = execute_sql("a.db", "SELECT created_at FROM messages")
    assert [created_at for (created_at,) in rows] == list(expected.values())


@pytest.mark.parametrize(
    "raw_timestamp",
    ["01/03/2027 10:00", "20240102", "2023-02-30", "2024-01-31 10:00 PM", "2024-01-31 10:00 EST"]
    + ["31 Foo 2024", "0001-01-01 00:00+01", "17000000001", "0", "2024-01-31 100"],
)
def test_import_keeps_and_reports_unparsed_timestamp(cli, raw_timestamp):
    timestamps = [raw_timestamp, "later"]
    items = [{**make_message("A", "x"), "created_at": timestamp} for timestamp in timestamps]
    saved = encode_transcript(items)
    note = cli("import", "a.db", stdin=saved, note_count=1)
    assert repr(raw_timestamp) in note
    assert "later" not in note
    assert "UTC" in note
    assert "skipped: 2" in cli("import", "a.db", stdin=saved, note_count=1)
    assert execute_sql("a.db", "SELECT created_at FROM messages") == [(raw_timestamp,), ("later",)]


def test_import_adds_only_missing_messages_in_both_directions(cli):
    def export_and_import(source, target):
        return cli("import", target, stdin=cli("read", source, "--all", "--json").encode())

    cli("post", "a.db", "User", "q1", "--name", "one")
    cli("post", "a.db", "User", "q2", "--name", "two")
    assert "added: 2, to 'one', 'two'" in export_and_import("a.db", "b.db")
    cli("post", "b.db", "Worker", "DONE", "--name", "one")
    assert re.search("added: 0.*skipped: 2", export_and_import("a.db", "b.db"))
    assert re.search("added: 1, to 'one'.*skipped: 2.*--append", export_and_import("b.db", "a.db"))
    assert read_contents("a.db") == read_contents("b.db") == ["q1", "q2", "DONE"]


def test_import_counts_duplicates_and_adds_messages_without_timestamp(cli):
    timed = {**make_message("A", "timed"), "created_at": "2024-01-31T12:00:00+02:00"}
    untimed = make_message("A", "untimed")
    cli("import", "a.db", stdin=encode_transcript([timed, timed, untimed]))
    execute_sql("a.db", "UPDATE messages SET created_at = '2024/01/31 10:00' WHERE id = 1")
    cli("import", "a.db", stdin=encode_transcript([timed, timed, untimed, timed]))
    assert read_contents("a.db") == ["timed", "timed", "untimed", "untimed", "timed"]
    note = cli("import", "a.db", "--append", stdin=encode_transcript([timed]))
    assert "added: 1" in note
    assert len(read_contents("a.db")) == 6


def test_import_matches_counter_model(cli):
    rng = random.Random(3)
    expected = Counter()
    keys = "channel", "agent_name", "content", "created_at"
    choices = ["a", ""], ["a", ""], ["a", "", "\0é"], ["2024-01-31 10:00:00", "2024-01-31 10:00:01"]
    for size in range(0, 60, 6):
        rows = [tuple(map(rng.choice, choices)) for _ in range(size)]
        items = [dict(zip(keys, row, strict=True)) for row in rows]
        cli("import", "a.db", stdin=encode_transcript(items))
        expected |= Counter(rows)
        assert Counter(execute_sql("a.db", f"SELECT {', '.join(keys)} FROM messages")) == expected


def test_export_preserves_every_conversation(cli):
    all_rows = "SELECT channel, agent_name, content, created_at FROM messages ORDER BY id"
    for index, name in enumerate(["q3", "", "é\n", "q3"]):
        cli("post", "a.db", "AB"[index % 2], TEXTS[index + 2], "--name", name)
    execute_sql("a.db", "UPDATE messages SET created_at = '2020-01-0' || id || ' 00:00:00'")
    cli("post", "b.db", "B", "already here")
    before = execute_sql("b.db", all_rows)
    exported = cli("read", "a.db", "--all", "--json").encode()
    cli("import", "b.db", stdin=exported)
    assert execute_sql("b.db", all_rows) == before + execute_sql("a.db", all_rows)
    latest = cli("read", "a.db", "--all", "--agent", "A", "--last", "1")
    assert latest == "A:  2020-01-03 00:00:00  é\\n\n    🔋 é 電池\n\n"
    cli("import", "c.db", "--name", "one", stdin=exported)
    assert cli("list", "c.db") == "one\n"
    assert len(read_contents("c.db")) == 4


@pytest.mark.parametrize("backend", ["file", "url"])
def test_export_of_one_conversation_keeps_its_name(cli, server, db, monkeypatch, backend):
    monkeypatch.setenv("CHANNELS_TOKEN", TOKEN)
    names = ["t1", "q3 review/é", "a/channels/b"]
    for name in names:
        cli("post", db, "A", "x", "--name", name)
        url = f"{server.url}/channels/{quote(name)}/"
        exported = cli("read", *([db, "--name", name] if backend == "file" else [url]), "--json")
        assert repr(name) in cli("import", "b.db", stdin=exported.encode())
    assert SqliteChannel.list_conversations("b.db") == names


def test_import_to_file_is_one_transaction(cli, channel, db):
    reject_content(channel, "bad")
    rows = [
        {"channel": "one", **make_message("A", "good")},
        {"channel": "two", **make_message("A", "bad")},
    ]
    assert "rejected" in cli("import", db, stdin=json.dumps(rows).encode(), status=1)
    assert read_contents(db) == []


def test_import_to_url_requires_one_conversation(cli, spec_server):
    rows = [
        {"channel": name, **make_message("A", name), "created_at": "2020-01-01"} for name in "ab"
    ]
    error = cli("import", spec_server.url, stdin=json.dumps(rows).encode(), status=1)
    assert re.search("several.*--name", error)
    note = cli("import", spec_server.url, stdin=json.dumps(rows[0]).encode(), note_count=1)
    assert "created_at" in note
    assert cli("read", spec_server.url) == "A:\n    a\n\n"
    assert parse_json_lines(cli("read", spec_server.url, "--json"))[0]["created_at"] is None


def test_import_to_url_merges_conversations_with_name(cli, spec_server):
    rows = [{"channel": name, **make_message("A", name)} for name in "ab"]
    cli("import", spec_server.url, "--name", "default", stdin=encode_transcript(rows))
    assert spec_server.conversations == {"/": [make_message("A", "a"), make_message("A", "b")]}


def test_import_reports_messages_without_timestamp(cli):
    timed = {**make_message("A", "timed"), "created_at": "2024-01-31"}
    assert "timestamp" not in cli("import", "a.db", stdin=encode_transcript([timed]))
    report = cli("import", "a.db", stdin=encode_transcript([timed]) + MESSAGE * 2)
    assert re.search("without a timestamp: 2 .*again", report)


def test_import_names_a_database_given_as_transcript(cli):
    cli("post", "backup.db", "A", "x")
    assert "backup.db is a SQLite database" in cli("import", "new.db", "backup.db", status=1)
    assert not os.path.exists("new.db")


def test_commands_report_an_empty_conversation(cli):
    cli("post", "a.db", "A", "x", "--name", "q3")
    assert "'q3'" in cli("read", "a.db", status=1)
    for command in "read", "clear":
        assert "'q4'" in cli(command, "a.db", "--name", "q4", note_count=1)
    assert read_contents("a.db") == ["x"]


@pytest.mark.parametrize("command", ["", *"post read import clear list backup serve".split()])
def test_help_is_printed(capsys, command):
    for flag in ["--help"] if command == "post" else ["--help", "-h"]:
        with pytest.raises(SystemExit, match="0"):
            channels.main([*command.split(), flag])
        assert (command or "post chat.db Researcher") in capsys.readouterr().out


def test_read_command_writes_to_pipe_or_null_device(channel, db):
    channel.post_many([make_message("A", "電池" * 500)] * 500)
    command = [sys.executable, channels.__file__, "read", db]
    assert "電池".encode() in subprocess.check_output(command)
    discarded = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert (discarded.returncode, discarded.stderr) == (0, b"")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.wait(30), child.stderr.read()) == (141, b"")
