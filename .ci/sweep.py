"""Time each method through the library, the server and the command line, at several sizes.

    python .ci/sweep.py

Prints median milliseconds, then what `follow` costs, and how much memory reading takes. It needs
Linux, for the servers' figures.
"""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from support import AUTH, ROOT, TOKEN, make_messages, start_process, start_server

from channels import HttpChannel, SqliteChannel

SIZES = {  # Messages, bytes in each, and whether another process is posting.
    "10": (10, 1000, False),
    "1,000": (1000, 1000, False),
    "100,000": (100_000, 1000, False),
    "20 of 1 MB": (20, 10**6, False),
    "1,000, busy file": (1000, 1000, True),
}
ENVIRONMENT = {**os.environ, "CHANNELS_TOKEN": TOKEN}
WRITER = """
import sys, time, channels
channel = channels.SqliteChannel(sys.argv[1], "busy")
for _ in range(100_000):
    channel.post("W", "x" * 1000)
    time.sleep(0.001)
"""


def measure_milliseconds(function, repeats=5):
    samples = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1000


def run_command(*arguments):
    command = [sys.executable, ROOT / "channels.py", *arguments]
    subprocess.run(command, stdout=subprocess.DEVNULL, env=ENVIRONMENT, check=True)


def time_operations(count, size, busy, stack):
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    path = f"{directory}/chat.db"
    transcript_path = f"{directory}/saved.json"
    batch = make_messages(count, "x" * size)
    file = stack.enter_context(SqliteChannel(path))
    url = stack.enter_context(start_server("built-in", path)).url + "/channels/default"
    remote = stack.enter_context(HttpChannel(url, AUTH))
    with open(transcript_path, "w") as output:
        json.dump(batch, output)
    if busy:
        stack.enter_context(start_process(sys.executable, "-c", WRITER, path, cwd=ROOT))

    def make_path():
        return f"{directory}/{uuid.uuid4().hex}.db"

    def read_once(channel):
        with channel:
            channel.messages()

    yield "library post_many", measure_milliseconds(lambda: file.post_many(batch), 1)
    yield "library list_conversations", measure_milliseconds(lambda: file.list_conversations(path))
    copy = make_path()  # No other channel has this open, so none of it is cached.
    yield "library backup", measure_milliseconds(lambda: file.backup(copy), 1)
    yield "library first read", measure_milliseconds(lambda: read_once(SqliteChannel(copy)))
    yield "server first read", measure_milliseconds(lambda: read_once(HttpChannel(url, AUTH)))
    for interface, channel in ("library", file), ("server", remote):
        yield f"{interface} later read", measure_milliseconds(channel.messages)
        yield (
            f"{interface} fetch_messages",
            measure_milliseconds(lambda c=channel: c.fetch_messages("Agent-1", 10)),
        )
        yield (
            f"{interface} wait",
            measure_milliseconds(lambda c=channel: c.wait("Agent-1", after=count - 4)),
        )
        yield f"{interface} post", measure_milliseconds(lambda c=channel: c.post("A", "x" * size))
    for interface, target in ("file", path), ("URL", url):
        for words in ["read"], ["read", "--json"], ["read", "--last", "5"], ["post", "A", "x"]:
            line = [words[0], target, *words[1:]]
            yield (
                f"command {' '.join(words)}, {interface}",
                measure_milliseconds(lambda a=line: run_command(*a), 3),
            )
    yield (
        "command read --all --json",
        measure_milliseconds(lambda: run_command("read", path, "--all", "--json"), 3),
    )
    yield "command list", measure_milliseconds(lambda: run_command("list", path), 3)
    yield (
        "command backup",
        measure_milliseconds(lambda: run_command("backup", path, make_path()), 1),
    )
    yield "library clear", measure_milliseconds(file.clear, 1)
    yield (
        "command import, file",
        measure_milliseconds(lambda: run_command("import", path, transcript_path), 1),
    )
    yield "command clear", measure_milliseconds(lambda: run_command("clear", path), 1)
    yield "server post_many", measure_milliseconds(lambda: remote.post_many(batch), 1)
    yield "server clear", measure_milliseconds(remote.clear, 1)


def get_cpu_seconds(process):
    user, system = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure_idle_follower(title, channel, server=None, seconds=20):
    with channel:
        following = channel.follow(after=10**6, timeout=seconds)
        start = time.process_time()
        server_start = server and get_cpu_seconds(server)
        assert list(following) == []
        report = f"{(time.process_time() - start) / seconds:.1%} of a core"
        if server:
            report += f", and the server {(get_cpu_seconds(server) - server_start) / seconds:.1%}"
    print(f"idle on 100,000, {title}: {report}")


def measure_idle_followers(directory):
    path = f"{directory}/idle.db"
    with SqliteChannel(path) as channel:
        channel.post_many(make_messages(100_000))
    measure_idle_follower("file", SqliteChannel(path))
    with start_server("built-in", path) as server:
        measure_idle_follower(
            "built-in server", HttpChannel(f"{server.url}/channels/default", AUTH), server
        )
    with start_process(sys.executable, "-c", WRITER, path, cwd=ROOT):
        measure_idle_follower("busy file", SqliteChannel(path))
    with start_server("spec") as server:
        channel = HttpChannel(server.url)
        channel.post_many(make_messages(100_000))
        measure_idle_follower("plain server", channel, server)


def measure_concurrent_followers(directory, followers=200, posts=20):
    """Print how long a post takes to reach many followers, while the file is busy elsewhere."""

    def measure_latencies(_):
        # All the first reads overlap, and together they can exceed the default timeout.
        with HttpChannel(f"{server.url}/channels/default", AUTH, timeout=120) as channel:
            following = channel.follow(after=10_000, timeout=120)
            ready.wait()
            return [time.time() - float(each["content"]) for each in islice(following, posts)]

    path = f"{directory}/followers.db"
    ready = threading.Barrier(followers + 1, timeout=120)
    with SqliteChannel(path) as writer, start_server("built-in", path) as server:
        writer.post_many(make_messages(10_000))
        with ThreadPoolExecutor(followers) as pool:
            results = pool.map(measure_latencies, range(followers))
            ready.wait()
            with start_process(sys.executable, "-c", WRITER, path, cwd=ROOT):
                for _ in range(posts):
                    time.sleep(0.5)
                    writer.post("A", time.time())
                latencies = [latency for result in results for latency in result]
    median = statistics.median(latencies)
    print(
        f"{followers} followers of 10,000: latency {median:.2f} s, maximum {max(latencies):.2f} s"
    )


def measure_read_last_memory(directory):
    path = f"{directory}/million.db"
    with SqliteChannel(path) as channel:
        channel.post_many(make_messages(10**6, "x" * 200))
    with start_server("built-in", path) as server:
        for interface, target in ("file", path), ("URL", f"{server.url}/channels/default"):
            code = f"import channels; channels.main(['read', {target!r}, '--last', '1']); input()"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with start_process(
                sys.executable, "-c", code, cwd=ROOT, env=ENVIRONMENT, **pipes
            ) as reader:
                reader.stdout.readline()
                print(f"read --last 1 of a million, {interface}: {get_peak_memory(reader)}")
        print(f"read --last 1 of a million, the server: {get_peak_memory(server)}")


def get_peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return f"{int(status.split('VmHWM:')[1].split()[0]) / 1024:.0f} MB"


def measure_follow_latency(title, open_channel):
    with open_channel() as writer, open_channel() as channel:
        writer.post_many(make_messages(1000))
        following = channel.follow(after=1000, timeout=5)
        delays = []
        for index in range(30):
            post = threading.Timer(index * 0.004, lambda: writer.post("A", time.perf_counter()))
            post.start()
            sent = float(next(following)["content"])
            delays.append(time.perf_counter() - sent)
            post.join()
    print(f"follow on 1,000, {title}: wakes within {max(delays) * 1000:.0f} ms")


def measure_cache_memory(title, channel):
    tracemalloc.start()
    size = sum(len(message["content"]) for message in channel.messages())
    retained, _ = tracemalloc.get_traced_memory()
    channel.close()
    gc.collect()
    remaining, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"memory, {title}: {retained / size:.2f}x the text, {remaining / size:.2f}x after close")


def main():
    table = {}
    for count, size, busy in SIZES.values():
        with ExitStack() as stack:
            for title, duration in time_operations(count, size, busy, stack):
                table.setdefault(title, []).append(f"{duration:.2f}")
    for title, cells in {"ms": SIZES, **table}.items():
        print(f"{title:30}", *(f"{cell:>17}" for cell in cells))
    with tempfile.TemporaryDirectory() as directory, start_server("spec") as spec:
        with start_server("built-in", f"{directory}/served.db") as built_in:
            for title, open_channel in {
                "file": lambda: SqliteChannel(f"{directory}/chat.db"),
                "built-in server": lambda: HttpChannel(f"{built_in.url}/channels/c", AUTH),
                "plain server": lambda: HttpChannel(spec.url),
            }.items():
                measure_follow_latency(title, open_channel)
                measure_cache_memory(title, open_channel())
        measure_idle_followers(directory)
        measure_concurrent_followers(directory)
        measure_read_last_memory(directory)


if __name__ == "__main__":
    main()
