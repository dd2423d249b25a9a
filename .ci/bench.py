"""Time channels.py beside its peers, and print median ratios. Above 1x, channels.py is faster.

    python .ci/bench.py [--baseline REVISION] [WORD ...]

Each WORD selects the rows whose title contains it. REVISION adds that commit as another peer.

The implementations alternate in each round, so drift in the machine affects all of them. Messages
are 1 KB, servers run in their own process and are reached by host name, and every post to a
database is synced. Databases are created under TMPDIR.
"""

import argparse
import asyncio
import json
import operator
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import urllib3
from support import (
    AUTH,
    ROOT,
    TEXT,
    import_revision,
    import_swarms,
    make_messages,
    start_process,
    start_server,
)

import channels

ROUNDS = 9
OTHER_AGENT = """
import sys, channels
with channels.SqliteChannel(sys.argv[1]) as channel:
    for _ in sys.stdin:
        channel.post("B", sys.argv[2])
        print(flush=True)
"""
swarms = import_swarms()

# --- Peers, each behind the channel's methods ---


class Urllib3Channel:
    def __init__(self, url, headers):
        self.url = url
        self.client = urllib3.PoolManager(headers=headers, retries=False, timeout=30)
        self.close = self.client.clear

    def send_request(self, method, body=None):
        response = self.client.request(method, self.url, json=body)
        assert response.status < 300
        return response

    def post(self, agent_name, content):
        self.send_request("POST", {"agent_name": agent_name, "content": str(content)})

    def messages(self):
        rows = self.send_request("GET").json()
        return [{"agent_name": str(r["agent_name"]), "content": str(r["content"])} for r in rows]


class AgentsSession:
    def __init__(self, path, name="default"):
        from agents import SQLiteSession

        self.session = SQLiteSession(name, path)
        self.loop = asyncio.new_event_loop()

    def post_many(self, rows):
        self.loop.run_until_complete(self.session.add_items(rows))

    def post(self, agent_name, content):
        self.post_many([{"agent_name": agent_name, "content": content}])

    def messages(self):
        return self.loop.run_until_complete(self.session.get_items())

    def close(self):
        self.session.close()
        self.loop.close()


FILES = {"current": channels.SqliteChannel, "swarms": swarms.SqliteChannel}
ALL_FILES = {**FILES, "OpenAI Agents": AgentsSession}
CLIENTS = {"current": channels.HttpChannel, "swarms": swarms.HttpChannel, "urllib3": Urllib3Channel}
MODULES = {"current": "channels", "httpx": "httpx", "urllib3": "urllib3"}

# --- Workloads: each returns the seconds that one operation takes with `channel_class` ---


def time_calls(count, function, thread_count=1):
    def repeat_calls(index):
        for _ in range(count):
            function(index)

    start = time.perf_counter()
    if thread_count == 1:
        repeat_calls(0)
    else:
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(repeat_calls, range(thread_count)))
    return (time.perf_counter() - start) / count / thread_count


def create_database(channel_class, directory, count=0, text=TEXT):
    path = f"{directory}/chat.db"
    writer_class = channel_class if channel_class is AgentsSession else channels.SqliteChannel
    with closing(writer_class(path)) as channel:
        channel.post_many(make_messages(count, text))
    return path


def take_turn(channel):
    channel.messages()
    channel.post("A", TEXT)


def make_post_workload(count, thread_count=1, text=TEXT):
    def time_workload(channel_class, directory):
        with closing(channel_class(create_database(channel_class, directory))) as channel:
            return time_calls(count, lambda _: channel.post("A", text), thread_count)

    return time_workload


def take_turn_and_wait(channel):
    count = len(channel.messages())
    channel.post("B", TEXT)
    if hasattr(channel, "wait"):
        channel.wait("B", after=count)
    else:  # The other libraries can only read every message again.
        assert channel.messages()[count]["agent_name"] == "B"


def make_turn_workload(size, count=50, function=take_turn):
    def time_workload(channel_class, directory):
        with closing(channel_class(create_database(channel_class, directory, size))) as channel:
            function(channel)
            return time_calls(count, lambda _: function(channel))

    return time_workload


def time_turns_after_external_post(channel_class, directory):
    """Time only the turns. Before each, another process posts and reports that."""
    path = create_database(channel_class, directory, 1000)
    seconds = []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start_process(sys.executable, "-c", OTHER_AGENT, path, TEXT, cwd=ROOT, **pipes) as other:
        with closing(channel_class(path)) as channel:
            channel.messages()
            for _ in range(50):
                print(file=other.stdin, flush=True)
                assert other.stdout.readline()
                seconds.append(time_calls(1, lambda _: take_turn(channel)))
    return statistics.mean(seconds)


def time_four_agents(channel_class, directory):
    path = create_database(channel_class, directory, 1000)
    with ExitStack() as stack:
        agents = [stack.enter_context(closing(channel_class(path))) for _ in range(4)]
        assert all(len(agent.messages()) == 1000 for agent in agents)
        return time_calls(12, lambda _: [take_turn(agent) for agent in agents]) / 4


def time_short_lived_channels(channel_class, directory):
    path = create_database(channel_class, directory, 50)

    def run_once(_):
        with closing(channel_class(path)) as channel:
            take_turn(channel)

    with closing(channel_class(path)):
        return time_calls(30, run_once)


def time_many_channels(channel_class, directory):
    path = create_database(channel_class, directory)

    def run_once(_):
        for channel in [channel_class(path, f"ticket-{index}") for index in range(300)]:
            channel.close()

    return time_calls(2, run_once)


def time_open_and_read(channel_class, directory):
    path = create_database(channel_class, directory, 5000)

    def run_once(_):
        with closing(channel_class(path)) as channel:
            assert len(channel.messages()) == 5000

    return time_calls(5, run_once)


def time_fetch_messages(channel_class, directory):
    with closing(channel_class(create_database(channel_class, directory, 5000))) as channel:
        return time_calls(2000, lambda _: channel.fetch_messages("Agent-1", 10))


def time_list_conversations(channel_class, directory):
    path = f"{os.path.dirname(directory)}/names.db"  # Half a gigabyte, so all rounds share it.
    if not os.path.exists(path):
        channels.SqliteChannel(path).close()
        with closing(sqlite3.connect(path)) as connection, connection:
            insert = "INSERT INTO messages (channel, agent_name, content) VALUES (?, 'A', ?)"
            connection.executemany(insert, ((f"c{n % 100}", TEXT) for n in range(500_000)))
    return time_calls(3, lambda _: channel_class.list_conversations(path))


def make_url(server):
    return f"{SERVERS[server]}/channels/{uuid.uuid4().hex}"


def make_http_post_workload(server):
    def time_workload(channel_class, directory):
        with closing(channel_class(make_url(server), AUTH)) as channel:
            return time_calls(300, lambda _: channel.post("A", TEXT))

    return time_workload


def time_create_and_post(channel_class, directory):
    def run_once(_):
        with closing(channel_class(make_url("keep-alive"), AUTH)) as channel:
            channel.post("A", TEXT)

    return time_calls(20, run_once)


def make_http_turn_workload(conversations, count, function=take_turn):
    def time_workload(channel_class, directory):
        server = BUILT_IN_SERVERS.get(channel_class.__module__, "keep-alive")
        with ExitStack() as stack:
            clients = []
            for _ in range(conversations):
                seeder = stack.enter_context(channels.HttpChannel(make_url(server), AUTH))
                seeder.post_many(make_messages(1000))
                clients.append(stack.enter_context(closing(channel_class(seeder.url, AUTH))))
                stack.callback(seeder.clear)
            assert all(len(client.messages()) == 1000 for client in clients)
            return time_calls(count, lambda index: function(clients[index]), conversations)

    return time_workload


def read_latest_ten(channel):
    can_filter = hasattr(channel, "wait")  # The other libraries can only read every message.
    assert len(channel.fetch_messages(limit=10) if can_filter else channel.messages()[-10:]) == 10


def time_import(module, directory):
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    cache = f"{os.path.dirname(directory)}/bytecode"
    cwd = os.path.dirname(directory) if module == "released" else ROOT
    command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", code]
    return min(json.loads(subprocess.check_output(command, cwd=cwd)) for _ in range(2))


TABLE = [
    ("One thread posting", ALL_FILES, make_post_workload(500)),
    ("16 threads posting on one channel", FILES, make_post_workload(100, thread_count=16)),
    ("Posting 1 MB messages", ALL_FILES, make_post_workload(10, text=TEXT * 1000)),
    ("A turn (read, then post) on 10 messages", ALL_FILES, make_turn_workload(10, count=20)),
    ("A turn on 1,000 messages", ALL_FILES, make_turn_workload(1000)),
    ("A turn on 100,000 messages", ALL_FILES, make_turn_workload(100_000, count=3)),
    (
        "A turn and a `wait` on 100,000 messages",
        FILES,
        make_turn_workload(100_000, count=3, function=take_turn_and_wait),
    ),
    ("A turn on 1,000, after another process's post", FILES, time_turns_after_external_post),
    ("Four agents, a channel each, taking turns on 1,000", FILES, time_four_agents),
    ("Open, read 50, post and close, with the file held open", FILES, time_short_lived_channels),
    ("Open and close 300 channels on one file", FILES, time_many_channels),
    ("Open and read 5,000 once", ALL_FILES, time_open_and_read),
    ("`fetch_messages(agent, 10)`", FILES, time_fetch_messages),
    ("`list_conversations`, 100 names in 500,000 rows", FILES, time_list_conversations),
    ("HTTP post to a keep-alive server", CLIENTS, make_http_post_workload("keep-alive")),
    ("HTTP post to a minimal HTTP/1.0 server", CLIENTS, make_http_post_workload("spec")),
    ("Make an HTTP channel and post once", CLIENTS, time_create_and_post),
    (
        "HTTP turn on 1,000: the built-in server, or an in-memory one for peers",
        CLIENTS,
        make_http_turn_workload(1, 50),
    ),
    ("The same, with 8 conversations busy at once", CLIENTS, make_http_turn_workload(8, 15)),
    ("HTTP: the latest 10 of 1,000", CLIENTS, make_http_turn_workload(1, 50, read_latest_ten)),
    ("Import", MODULES, time_import),
]
SERVERS = {}
# The key is the client's module.
BUILT_IN_SERVERS = {"channels": "built-in", "released": "baseline"}


def measure_row(implementations, workload, root_directory):
    seconds = {name: [] for name in implementations}
    for index in range(ROUNDS):
        for name in list(implementations)[:: 1 if index % 2 else -1]:
            with tempfile.TemporaryDirectory(dir=root_directory) as directory:
                seconds[name].append(workload(implementations[name], directory))
    current = seconds.pop("current")
    ratios = [
        f"{statistics.median(map(operator.truediv, peer, current, strict=True)):.2f}x {name}"
        for name, peer in seconds.items()
    ]
    return f"{statistics.median(current) * 1000:.3g} ms | {', '.join(ratios)}"


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--baseline")
    parser.add_argument("words", nargs="*", default=[""])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        for server in "spec", "keep-alive", "built-in":
            SERVERS[server] = stack.enter_context(start_server(server, f"{root}/served.db")).url
        if args.baseline:
            baseline_server = start_server("built-in", f"{root}/baseline.db", args.baseline)
            SERVERS["baseline"] = stack.enter_context(baseline_server).url
            baseline = import_revision(args.baseline, root)
            FILES["baseline"] = ALL_FILES["baseline"] = baseline.SqliteChannel
            CLIENTS["baseline"] = baseline.HttpChannel
            MODULES["baseline"] = "released"
        print("| Work | Time | Speed against peers |\n|---|---|---|")
        for title, implementations, workload in TABLE:
            if any(word in title for word in args.words):
                print(f"| {title} | {measure_row(implementations, workload, root)} |", flush=True)


if __name__ == "__main__":
    main()
