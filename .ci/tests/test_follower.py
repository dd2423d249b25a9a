"""How `follow`, `afollow` and `wait` handle changes, slow reads and errors."""

import asyncio
import itertools
import json
import random
import sqlite3
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from helpers import make_response, wait_until
from support import (
    ANY_PORT,
    AUTH,
    ListChannel,
    collect_messages,
    execute_sql,
    get_contents,
    make_message,
    run_server,
    send_request,
)

import channels
from channels import HttpChannel, SqliteChannel


def schedule_at(clock, event_time, action, *arguments):
    """Call `action` once, in the first sleep that ends after `event_time` on the virtual clock."""

    def on_sleep():
        if clock.now >= event_time:
            clock.on_sleep = lambda: None
            action(*arguments)

    clock.on_sleep = on_sleep


@pytest.mark.parametrize("changed", ["x", "xyz", "wxyz", "aBc", "ab"])
def test_follow_restarts_if_change_could_be_a_repost(changed):
    channel = ListChannel([make_message("A", content) for content in "abc"])
    following = channel.follow(after=2, timeout=0)
    assert next(following) == make_message("A", "c")
    channel.rows[:] = [make_message("A", content) for content in changed]
    assert get_contents(following) == list(changed)


@pytest.mark.parametrize("backend", ["file", "server"])
@pytest.mark.parametrize("condition", ["id = 1", "id % 2 = 0", "id BETWEEN 2 AND 19"])
def test_follow_distinguishes_equal_messages_by_id(channel, server, db, backend, condition):
    channel.post_many([make_message("A", "same")] * 20)
    execute_sql(db, "UPDATE messages SET created_at = '2020-01-01 00:00:00'")
    with HttpChannel(server.url + "/channels/default", AUTH) as remote:
        following = (channel if backend == "file" else remote).follow(after=20, timeout=0)
        execute_sql(db, f"DELETE FROM messages WHERE {condition}")
        channel.post("A", "same")
        assert get_contents(following) == ["same"]


def test_follow_repeats_nothing_after_old_edit_and_recent_deletion():
    channel = ListChannel([make_message("A", str(index)) for index in range(30)])
    following = channel.follow(after=30, timeout=0)
    channel.rows[2] = make_message("A", "edited")
    channel.rows[28:] = [make_message("A", "new")]
    assert get_contents(following) == ["new"]


def test_follow_detects_clear_before_first_next():
    channel = ListChannel([make_message("A", "old")])
    following = channel.follow(after=1, timeout=0)
    channel.rows[:] = [make_message("A", "new")]
    assert get_contents(following) == ["new"]


def test_follow_skips_nothing_after_an_edit():
    channel = ListChannel([make_message("A", content) for content in "abc"])
    following = channel.follow(timeout=0)
    channel.rows[2] = make_message("A", "C")
    assert get_contents(following) == list("abC")


@pytest.mark.parametrize(
    "changed, expected",
    [
        (["A new"], "new"),
        (["A new", "A ok", "U task"], "new"),
        (["U other", "A new", "U task"], "new"),
        (["U first", "A new"], "new"),
        (["U first", "A old", "U task", "A new"], "new"),
        (["U edited", "A old", "U task", "A new"], "old"),
        (["U first", "A edited", "U task", "A new"], "edited"),
        (["A old", "A new"], "old"),
    ],
)
def test_wait_treats_ambiguous_change_as_clear(changed, expected):
    reads = iter([["U first", "A old", "U task"], changed])
    channel = ListChannel([])
    channel.messages = lambda: [make_message(*text.split()) for text in next(reads)]
    assert channel.wait("A", after=3, timeout=5) == make_message("A", expected)


def test_wait_detects_new_round_with_same_last_message():
    reads = iter(
        [
            [make_message("A", "hello"), make_message("C", "ok")],
            [make_message("B", "response"), make_message("C", "ok")],
        ]
    )
    channel = ListChannel([])
    channel.messages = lambda: next(reads)
    assert channel.wait("B", after=2, timeout=5) == make_message("B", "response")


def test_follow_can_start_past_the_end():
    channel = ListChannel([])
    new_messages = [make_message("A", content) for content in "abc"]
    threading.Timer(0.05, channel.post_many, [new_messages]).start()
    assert next(channel.follow(after=2, timeout=5)) == make_message("A", "c")


def test_follow_raises_for_negative_after_and_read_errors(db):
    with pytest.raises(ValueError, match="after"):
        next(ListChannel([]).follow(after=-1))
    with SqliteChannel(db) as channel, pytest.raises(sqlite3.OperationalError):
        channel.post("A", "first")
        for _ in channel.follow(timeout=5):
            channel.conn.execute("DROP TABLE messages")


def test_wait_times_out_while_other_agents_post():
    class Busy(ListChannel):
        def messages(self):
            self.post("B" if len(self.rows) < 50 else "A", "noise")
            return self.rows

    with pytest.raises(TimeoutError, match="'A'"):
        Busy([]).wait("A", after=0, timeout=0.1)


def test_wait_timeout_names_its_arguments(channel):
    channel.post_many([make_message("A", "x")] * 3)
    with pytest.raises(TimeoutError, match="'A' .* after=7 .* 3$") as caught:
        channel.wait("A", after=7, timeout=0)
    assert repr(channel) in str(caught.value)


def test_wait_timeout_omits_custom_repr():
    class LeakyRepr(ListChannel):
        def __repr__(self):
            return "LeakyRepr(password='secret')"

    with pytest.raises(TimeoutError, match="LeakyRepr,"):
        LeakyRepr([]).wait("A", after=0, timeout=0)


@pytest.mark.parametrize("shared", [3, 8])
def test_follow_detects_new_round_with_short_shared_sequence(shared):
    def make_round(name):
        texts = [f"{name} {index}" for index in range(12)]
        texts[2 : 2 + shared] = map(str, range(shared))
        return [make_message("A", text) for text in [*[name] * 6, *texts]]

    channel = ListChannel(make_round("old"))
    following = channel.follow(after=18, timeout=0)
    channel.rows = make_round("new")
    assert list(following) == channel.rows


def test_follower_treats_close_during_read_as_close():
    class ClosedDuringRead(ListChannel):
        def messages(self):
            if self.rows:
                return [self.rows.pop()]
            self.close()
            raise ConnectionError("closed by another thread")

    assert list(ClosedDuringRead([make_message("A", "x")]).follow()) == []
    with pytest.raises(RuntimeError, match="closed"):
        ClosedDuringRead([]).wait("A", after=0)


def test_afollow_stops_reading_when_cancelled(db):
    reads = []
    thread_count = threading.active_count()

    class Counted(SqliteChannel):
        def messages(self):
            reads.append(self.name)
            return super().messages()

    async def forward_messages(channel, received):
        async for message in channel.afollow():
            received.put_nowait((channel.name, message["content"]))

    async def main(listeners):
        loop = asyncio.get_running_loop()
        received = asyncio.Queue()
        tasks = [asyncio.create_task(forward_messages(channel, received)) for channel in listeners]
        for channel in reversed(listeners):
            await loop.run_in_executor(None, channel.post, "A", channel.name)
        assert {await received.get() for _ in tasks} == {(str(n), str(n)) for n in range(100)}
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert threading.active_count() < thread_count + 50
        await asyncio.sleep(0.2)  # A read in progress still finishes.
        reads.clear()
        await asyncio.sleep(0.2)
        assert reads == []
        assert received.empty()

    with ExitStack() as stack:
        listeners = [stack.enter_context(Counted(db, index)) for index in range(100)]
        asyncio.run(asyncio.wait_for(main(listeners), 30))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("backend", ["list", "file", "server"])
def test_follow_is_exact_through_old_edits_and_deletions(backend, seed, server, db, clock):
    rng = random.Random(seed)
    listed = []
    channel = {
        "list": lambda: ListChannel(listed),
        "file": lambda: SqliteChannel(db),
        "server": lambda: HttpChannel(server.url + "/channels/default", AUTH),
    }[backend]()
    nth = "WHERE id = (SELECT id FROM messages ORDER BY id LIMIT 1 OFFSET ?)"
    with channel:
        channel.post_many(make_message("A", rng.choice("xy")) for _ in range(60))
        following = channel.follow(after=60, timeout=1)
        for step in range(25):
            count = len(channel.messages())
            if rng.random() < 0.5:
                for index in sorted(rng.sample(range(count), 2), reverse=True):
                    del listed[index : index + 1]
                    execute_sql(db, f"DELETE FROM messages {nth}", index)
            else:
                index, text = rng.randrange(count - 10), rng.choice("xyz")
                listed[index : index + 1] = [make_message("A", text)] if listed else []
                execute_sql(db, f"UPDATE messages SET content = ? {nth}", text, index)
            new_messages = [make_message("A", f"new {step}"), make_message("A", rng.choice("xy"))]
            channel.post_many(new_messages)
            assert [next(following), next(following)] == new_messages


@pytest.mark.parametrize("condition, second", [("id > 2", "id"), ("id % 2 = 0", "0")])
def test_follow_does_not_treat_large_deletion_as_clear(channel, db, clock, condition, second):
    channel.post_many(make_message("A", index) for index in range(8))
    execute_sql(db, f"UPDATE messages SET created_at = '2020-01-01 00:00:0' || {second}")
    # If every row is from the same second, a repost is possible until a second has passed.
    event_time = 0 if second == "id" else 1.2
    schedule_at(clock, event_time, execute_sql, db, f"DELETE FROM messages WHERE {condition}")
    assert list(channel.follow(after=8, timeout=2)) == []
    assert len(channel.messages()) < 8


def test_follow_detects_clear_interleaved_with_another_conversation(channel, db):
    def post_round(texts):
        execute_sql(db, "DELETE FROM messages")
        for text in texts:
            for name in "default", "other":
                execute_sql(
                    db, "INSERT INTO messages VALUES (NULL, ?, 'A', ?, 'one second')", name, text
                )

    post_round(["prompt", "task", "response"])
    following = channel.follow(after=3, timeout=0)
    post_round(["prompt", "task"])
    assert get_contents(following) == ["prompt", "task"]


class TimedChannel(ListChannel):
    """A channel whose reads take `durations` on the virtual clock. The last duration repeats."""

    def __init__(self, clock, *durations):
        super().__init__([make_message("B", "x")])
        self.clock = clock
        self.durations = list(durations)
        self.polls = []

    def messages(self):
        self.polls.append(self.clock.now)
        self.clock.now += self.durations.pop(0) if self.durations[1:] else self.durations[0]
        return self.rows


def get_intervals(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def test_poll_interval_is_at_most_ten_seconds(clock):
    channel = TimedChannel(clock, 5)
    assert list(channel.follow(after=1, timeout=100)) == []
    assert 15 <= max(get_intervals(channel.polls)) < 15.1


def test_close_interrupts_backoff(clock):
    channel = TimedChannel(clock, 1)
    schedule_at(clock, 4, channel.close)
    assert list(channel.follow(after=1)) == []
    assert len(channel.polls) == 3
    assert clock.now < 4.1


def test_single_slow_poll_causes_no_backoff(clock):
    channel = TimedChannel(clock, 0, 0, 0, 0.5, 0)
    assert list(channel.follow(after=1, timeout=3)) == []
    assert 0.5 < max(get_intervals(channel.polls)) < 0.6


def test_follower_makes_one_extra_poll_after_yielding(clock):
    channel = TimedChannel(clock, 0)
    following = channel.follow()
    for _ in range(6):
        channel.post(**next(following))
    assert channel.polls[1:] == [0, 0, 0.075, 0.075, 0.15, 0.15]


def test_wait_makes_one_request_if_message_exists(mock_server):
    server = mock_server(make_response(body=json.dumps([make_message("A", "ready")]).encode()))
    with HttpChannel(server.url) as channel:
        assert channel.wait("A", after=0) == make_message("A", "ready")
        assert len(server.requests) == 1


def test_follower_backs_off_after_slow_polls(monkeypatch):
    now, polls = [0], []

    class Slow(ListChannel):
        def messages(self):
            polls.append(now[0])
            now[0] += 0.1
            return self.rows

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    with pytest.raises(TimeoutError):
        Slow([make_message("B", "x")]).wait("A", after=0, timeout=60)
    assert 0.05 < len(polls) * 0.1 / 60 < 0.15
    assert polls[1] < 0.2
    assert now[0] < 60.3


def test_afollow_leaves_default_executor_free_when_reads_stall():
    class Stalled(ListChannel):
        def messages(self):
            stalled_reads.append(self)
            if not resume.wait(5):
                resume.set()
            return []

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        tasks = asyncio.gather(
            *(collect_messages(Stalled([]).afollow(timeout=0)) for _ in range(12))
        )
        await asyncio.sleep(0)
        await asyncio.to_thread(wait_until, lambda: len(stalled_reads) == 12)
        assert not resume.is_set()
        resume.set()
        await tasks

    stalled_reads = []
    resume = threading.Event()
    asyncio.run(main())


@pytest.fixture(params=["file", "server"])
def follower(request, channel):
    """A channel on the same conversation as `channel`, directly or through the built-in server."""
    if request.param == "file":
        yield channel
    else:
        url = request.getfixturevalue("server").url + "/channels/default"
        with HttpChannel(url, AUTH) as remote:
            yield remote


@pytest.mark.parametrize("redacted, repeated", [("1, 395", 0), ("1, 399", 2), ("400", 1)])
def test_follow_repeats_only_recently_redacted_rows(channel, follower, db, redacted, repeated):
    channel.post_many(make_message("A", index) for index in range(400))
    execute_sql(db, "UPDATE messages SET created_at = '2020-01-01 00:00:00'")
    following = follower.follow(after=400, timeout=0)
    execute_sql(db, f"UPDATE messages SET content = '***' WHERE id IN ({redacted})")
    channel.post("A", "new")
    assert list(following) == channel.messages()[400 - repeated :]


def test_follow_repeats_only_latest_second_after_full_redaction(channel, follower, db):
    channel.post_many(make_message("A", index) for index in range(400))
    execute_sql(
        db, "UPDATE messages SET created_at = datetime(1700000000 + (id - 1) / 2, 'unixepoch')"
    )
    following = follower.follow(after=400, timeout=0)
    execute_sql(db, "UPDATE messages SET content = 'redacted ' || id")
    assert get_contents(following) == ["redacted 399", "redacted 400"]


@pytest.mark.parametrize("imported", ["1999-01-01 00:00:00", "2999-01-01 00:00:00"])
def test_follow_finds_latest_second_despite_imported_timestamp(channel, db, imported):
    timestamps = sorted([imported, "2020-01-01 00:00:00"], reverse=True)
    for timestamp in timestamps:
        execute_sql(db, "INSERT INTO messages VALUES (NULL, 'default', 'A', 'old', ?)", timestamp)
    following = channel.follow(after=2, timeout=0)
    execute_sql(db, "UPDATE messages SET content = 'reposted' WHERE created_at LIKE '2020%'")
    assert "reposted" in get_contents(following)


@pytest.mark.parametrize("prefix, repeated", [(8, 8), (9, 0)])
def test_follow_treats_only_short_prefix_as_repost(prefix, repeated):
    channel = ListChannel([make_message("A", str(index)) for index in range(30)])
    following = channel.follow(after=30, timeout=0)
    del channel.rows[prefix:]
    assert len(list(following)) == repeated


def test_wait_handles_capped_log_with_repeated_content(clock):
    def append_response():
        channel.rows = [*channel.rows[1:], make_message("A", "yes")]

    channel = ListChannel(
        [make_message("U", str(index)) for index in range(20)] + [make_message("A", "yes")] * 4
    )
    clock.on_sleep = append_response
    assert channel.wait("A", after=24, timeout=0.05) == make_message("A", "yes")


@pytest.mark.parametrize("second, is_returned", [("id", False), ("0", True)])
def test_wait_skips_recent_redaction_if_clear_is_impossible(
    channel, follower, db, clock, second, is_returned
):
    channel.post_many([make_message("User", "task"), make_message("A", "old")])
    execute_sql(db, f"UPDATE messages SET created_at = '2020-01-01 00:00:0' || {second}")
    schedule_at(clock, 0, execute_sql, db, "UPDATE messages SET content = '***' WHERE id = 2")
    with ExitStack() if is_returned else pytest.raises(TimeoutError):
        assert follower.wait("A", after=2, timeout=1) == make_message("A", "***")


@pytest.mark.parametrize("event_time, expected", [(0.9, ["task", "***"]), (1.1, [])])
def test_follow_ignores_redaction_once_settled(channel, follower, db, clock, event_time, expected):
    channel.post_many([make_message("User", "task"), make_message("A", "old")])
    execute_sql(db, "UPDATE messages SET created_at = '2020-01-01 00:00:00'")
    schedule_at(
        clock, event_time, execute_sql, db, "UPDATE messages SET content = '***' WHERE id = 2"
    )
    assert get_contents(follower.follow(after=2, timeout=2)) == expected


def test_follow_repeats_everything_after_full_redaction_without_ids():
    channel = ListChannel([make_message("A", str(index)) for index in range(50)])
    following = channel.follow(after=50, timeout=0)
    channel.rows = [make_message("A", "***")] * 50
    assert len(list(following)) == 50


@pytest.mark.parametrize(
    "count, full_reads", [(0, 0), (1, 0), (2, 0), (125, 0), (126, 0), (4093, 0), (4094, 1)]
)
def test_poll_of_busy_file_reads_only_the_tail(spy, follower, db, count, full_reads):
    with SqliteChannel(db) as writer:
        writer.post_many([make_message("A", "old")] * 8200)
        following = follower.follow(after=8200, timeout=0)
        spy.statements.clear()
        execute_sql(db, "INSERT INTO messages VALUES (NULL, 'other', 'A', 'x', '')")
        writer.post_many([make_message("A", "x")] * count)
    assert get_contents(following) == ["x"] * count
    assert (max(spy.get_read_limits()) > 4096) == full_reads


def test_idle_poll_downloads_no_rows(server, channel, monkeypatch):
    def record_status(handler, status, reason):
        statuses.append(status)
        send_response(handler, status, reason)

    statuses = []
    send_response = server.RequestHandlerClass.send_response_only
    monkeypatch.setattr(server.RequestHandlerClass, "send_response_only", record_status)
    channel.post_many([make_message("A", "x")] * 10)
    with HttpChannel(server.url + "/channels/default", AUTH) as remote:
        assert list(remote.follow(after=10, timeout=0.6)) == []
    assert statuses[:2] == [200, 200]
    assert set(statuses[2:]) == {304}


def test_follower_frees_deleted_rows(channel, clock):
    def post_and_prune():
        channel.post("A", "x" * 50_000)
        with channel.conn:
            channel.conn.execute(
                "DELETE FROM messages WHERE id < (SELECT MAX(id) - 5 FROM messages)"
            )

    clock.on_sleep = post_and_prune
    following = channel.follow()
    tracemalloc.start()
    for _ in range(100):
        next(following)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 30 * 50_000


@pytest.mark.parametrize("call", ["wait", "follow"])
def test_follower_survives_server_restart(db, clock, call):
    def restart_server():
        if clock.now < 1:
            clock.on_sleep = lambda: None
            servers.close()
            clock.now = 1
            clock.on_sleep = restart_server
        elif clock.now > 35:
            clock.on_sleep = lambda: None
            execute_sql(db, "INSERT INTO messages VALUES (NULL, 'default', 'A', 'response', '')")
            servers.enter_context(
                run_server(channels.make_server(db, **{**ANY_PORT, "port": port}))
            )

    with ExitStack() as servers:
        port = servers.enter_context(run_server(channels.make_server(db, **ANY_PORT))).server_port
        clock.on_sleep = restart_server
        with HttpChannel(f"http://127.0.0.1:{port}/channels/default", AUTH) as channel:
            if call == "wait":
                assert channel.wait("A", after=0, timeout=60) == make_message("A", "response")
            else:
                assert next(channel.follow()) == make_message("A", "response")
        assert clock.now > 35


@pytest.mark.parametrize(
    "status, timeout, duration",
    [(502, None, 60), (503, 5, 5), (408, 5, 5), (429, 5, 5), (401, None, 0), (200, None, 0)],
)
def test_follower_retries_only_transient_errors_until_deadline(
    mock_server, clock, status, timeout, duration
):
    server = mock_server(make_response())
    clock.on_sleep = lambda: setattr(server, "response", make_response(f"{status} No", b"{}"))
    with HttpChannel(server.url) as channel, pytest.raises(channels.HTTPError):
        list(channel.follow(timeout=timeout))
    assert duration <= clock.now < duration + 1
    assert 1.5 * duration <= len(server.requests) - 3 <= 2 * duration + 1  # About twice a second.


def test_follower_resets_retry_deadline_after_recovery(mock_server, clock):
    def update_response():
        is_down = 1 < clock.now < 41 or 50 < clock.now < 90
        body = json.dumps([make_message("A", "back")] * (clock.now > 91)).encode()
        server.response = make_response("503 No") if is_down else make_response(body=body)

    server = mock_server(make_response())
    clock.on_sleep = update_response
    with HttpChannel(server.url) as channel:
        assert channel.wait("A", after=0) == make_message("A", "back")
        assert clock.now < 91.6


def test_follower_raises_first_error_immediately(unreachable_url, clock):
    with HttpChannel(unreachable_url) as channel:
        for call in channel.follow, lambda: channel.wait("A", after=0):
            with pytest.raises(channels.ConnectError):
                call()
    assert clock.now == 0


@pytest.mark.parametrize("filters", ["[]", "[null, 5]", '["System", null]'])
def test_server_returns_only_what_messages_returns(channel, db, filters):
    class Hiding(SqliteChannel):
        def messages(self):
            return [each for each in super().messages() if each["content"] != "secret"]

    channel.post_many([make_message("System", "secret"), make_message("System", "public")])
    with run_server(channels.make_server(lambda name: Hiding(db, name), **ANY_PORT)) as server:
        rows = json.loads(send_request(server, headers={**AUTH, "Channels-Rows": filters}).body)
    assert rows == [[None, "System", "public", None]]


class Reminding(SqliteChannel):
    def messages(self):
        return [*super().messages(), make_message("System", "Be brief.")]


class HidingStatus(SqliteChannel):
    """This returns the stored messages, and so has ids, until a status line is outdated."""

    def messages(self):
        stored = super().messages()
        return [each for each in stored[:-1] if each["agent_name"] != "Status"] + stored[-1:]


@pytest.fixture(params=["directly", "through the server"])
def open_subclass(request, db):
    def open_subclass(channel_class):
        if request.param == "directly":
            return stack.enter_context(channel_class(db))
        server = stack.enter_context(
            run_server(channels.make_server(lambda _: channel_class(db), **ANY_PORT))
        )
        return stack.enter_context(HttpChannel(server.url + "/channels/default", AUTH))

    with ExitStack() as stack:
        yield open_subclass


@pytest.mark.parametrize("channel_class", [Reminding, HidingStatus])
def test_wait_returns_no_old_message_from_changing_view(
    open_subclass, channel, clock, channel_class
):
    view = open_subclass(channel_class)
    for index in range(4):
        count = len(view.messages())
        channel.post_many(
            [make_message("User", f"question {index}"), make_message("Status", "thinking")]
        )
        schedule_at(clock, 0, channel.post, "A", f"response {index}")
        assert view.wait("A", after=count, timeout=1) == make_message("A", f"response {index}")


def test_wait_returns_repeated_response_from_a_view(open_subclass, channel, clock):
    channel.post_many(make_message(*text.split()) for text in ["User q0", "Bot ok", "User q1"])
    schedule_at(clock, 0, channel.post, "Bot", "ok")
    assert open_subclass(Reminding).wait("Bot", after=4, timeout=1) == make_message("Bot", "ok")


def test_follow_does_not_repeat_when_view_loses_ids(open_subclass, channel):
    channel.post_many(
        [*(make_message("A", index) for index in range(20)), make_message("Status", "thinking")]
    )
    following = open_subclass(HidingStatus).follow(after=21, timeout=0)
    channel.post("A", "new")
    assert get_contents(following) == ["new"]


def test_wait_detects_clear_behind_a_view(channel, db, clock):
    channel.post_many([make_message("Manager", "task"), make_message("Worker", "response")])
    schedule_at(clock, 0, lambda: (channel.clear(), channel.post("Manager", "task")))
    with Reminding(db) as view:
        assert view.wait("Manager", after=3, timeout=1) == make_message("Manager", "task")


def test_wait_returns_no_old_message_from_override_that_reads_conn(channel, db, clock):
    class RemindingWithSql(SqliteChannel):
        def messages(self):
            pairs = self.conn.execute("SELECT agent_name, content FROM messages").fetchall()
            return [make_message(*pair) for pair in [*pairs, ("System", "Be brief.")]]

    channel.post_many([make_message("A", "old"), make_message("User", "question")])
    schedule_at(clock, 0, channel.post, "A", "new")
    with RemindingWithSql(db) as view:
        assert view.wait("A", after=2, timeout=1) == make_message("A", "new")


def test_follow_detects_new_round_that_ends_with_the_same_repeated_message():
    channel = ListChannel([make_message("A", content) for content in ["old", "ok", "ok", "ok"]])
    following = channel.follow(after=4, timeout=0)
    channel.rows = [make_message("A", "new"), *channel.rows[1:]]
    assert list(following) == channel.rows


def test_override_that_reads_another_channel_keeps_its_own_ids(channel, db):
    class Comparing(SqliteChannel):
        def messages(self):
            messages = super().messages()
            assert messages == channel.messages()
            return messages

    channel.post("A", "x")
    with Comparing(db, "other") as other:
        other.post("A", "x")
        assert [message["id"] for message in other.fetch_messages()] == [2]


def test_wait_returns_no_old_message_when_view_regains_ids(open_subclass, channel, clock):
    class RemindingAfterUser(SqliteChannel):
        def messages(self):
            stored = super().messages()
            if stored[-1]["agent_name"] == "User":
                stored.append(make_message("System", "Be brief."))
            return stored

    channel.post_many([make_message("A", "old"), make_message("User", "question")])
    schedule_at(clock, 0, channel.post, "A", "new")
    view = open_subclass(RemindingAfterUser)
    assert view.wait("A", after=3, timeout=1) == make_message("A", "new")


def test_first_post_under_a_view_is_not_a_clear(channel, db):
    class Prompting(SqliteChannel):
        def messages(self):
            return [make_message("System", "Be brief."), *super().messages()]

    with Prompting(db) as view:
        following = view.follow(after=1, timeout=0)
        channel.post("A", "first")
        assert get_contents(following) == ["first"]


def post_a_second_apart(channel, db):
    """Post a task and a response. The task is from an earlier second, so no clear is possible."""
    channel.post_many([make_message("User", "task"), make_message("A", "old")])
    execute_sql(db, "UPDATE messages SET created_at = '2020-01-01 00:00:0' || id")


def test_follow_ignores_edit_of_agent_name_once_settled(channel, db, clock):
    post_a_second_apart(channel, db)
    schedule_at(clock, 1.1, execute_sql, db, "UPDATE messages SET agent_name = 'B'")
    assert list(channel.follow(after=2, timeout=2)) == []


@pytest.mark.parametrize(
    "change, agent_name", [("agent_name = 'B'", "B"), ("id = 3", "A")], ids=["agent_name", "id"]
)
def test_wait_does_not_skip_replacement_with_another_agent_or_id(
    channel, db, clock, change, agent_name
):
    post_a_second_apart(channel, db)
    replace_row = f"UPDATE messages SET content = 'new', {change} WHERE id = 2"
    schedule_at(clock, 0, execute_sql, db, replace_row)
    assert channel.wait(agent_name, after=2, timeout=1) == make_message(agent_name, "new")
