"""The cache of SQLite results is current and bounded."""

import random
import sys
import tracemalloc
from contextlib import ExitStack

import pytest
from support import execute_sql, get_contents, make_message

import channels
from channels import SqliteChannel


def test_cache_reads_only_new_rows_and_evicts(db, monkeypatch):
    def get_first_content(channel):
        return channel.messages()[0]["content"]

    monkeypatch.setattr(channels, "_CACHE_SIZE", 50_000)
    with ExitStack() as stack:
        first, *others = [stack.enter_context(SqliteChannel(db, index)) for index in range(9)]
        first.post("A", "x" * 10_000)
        kept = get_first_content(first)
        first.post("A", "more")
        assert get_first_content(first) is kept
        for other in others:
            other.post("A", "x" * 10_000)
            other.messages()
        assert get_first_content(first) is not kept


@pytest.mark.parametrize(
    "count, text",
    [
        (300, "x" * 10_000),
        (300, "🔋" + "x" * 10_000),
        (25, "x" * 400_000),
        (5000, ""),
        (20_000, None),
    ],
    ids=["ASCII", "emoji", "large", "tiny", "empty"],
)
def test_cache_stays_within_its_limit(channel, monkeypatch, count, text):
    monkeypatch.setattr(channels, "_CACHE_SIZE", 1_000_000)
    if text is not None:
        with channel.conn:
            insert = "INSERT INTO messages (channel, agent_name, content) VALUES (?, 'Writer', ?)"
            channel.conn.executemany(insert, [(str(index), text) for index in range(count)])
    largest = 0
    tracemalloc.start()
    for index in range(count):
        channel.name = str(index)
        assert len(channel.messages()) == (text is not None)
        largest = max(largest, tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert largest < 1_050_000 + sys.getsizeof(text)  # The latest entry is not counted.


def test_cache_sees_changes_by_triggers(channel):
    prune = "DELETE FROM messages WHERE id < NEW.id"
    channel.conn.execute(f"CREATE TRIGGER prune AFTER INSERT ON messages BEGIN {prune}; END")
    for text in "ab":
        channel.post("A", text)
        assert get_contents(channel.messages()) == [text]


def test_cache_never_mixes_old_and_new_rows(spy, db):
    def replace_rows():
        execute_sql(db, "DELETE FROM messages")
        for text in "xyz":
            execute_sql(db, "INSERT INTO messages VALUES (NULL, 'default', 'A', ?, '')", text)

    with SqliteChannel(db) as channel:
        channel.post("A", "old")
        channel.messages()
        channel.post("A", "uncached")
        spy.run_before("MAX(id)", replace_rows)
        assert get_contents(channel.messages()) == ["x", "y", "z"]


def test_cache_serves_repeated_filtered_reads(spy, db):
    with SqliteChannel(db) as channel:
        channel.post_many(make_message(agent_name, "x") for agent_name in "ABAB")
        for _ in range(3):
            assert [message["id"] for message in channel.fetch_messages("A", 1)] == [3]
    assert spy.get_read_limits() == [1]


@pytest.mark.parametrize("seed", range(3))
def test_cache_matches_sql_for_every_query(channel, db, seed):
    rng = random.Random(seed)
    with SqliteChannel(db, "other") as other:
        for step in range(400):
            target, agent_name = rng.choice([channel, other]), rng.choice("AB")
            action = rng.random()
            if action < 0.4:
                target.post_many([make_message(agent_name, step)] * rng.randrange(4))
            elif action < 0.45:
                target.clear()
            elif action < 0.5:
                execute_sql(db, "DELETE FROM messages WHERE id % 3 = ?", step % 3)
            query = "SELECT agent_name, content FROM messages WHERE channel = ? ORDER BY id"
            expected = [make_message(*pair) for pair in execute_sql(db, query, target.name)]
            assert target.messages() == expected
            if rng.random() < 0.2:  # A read with ids then serves `messages` too.
                assert get_contents(target.fetch_messages()) == get_contents(expected)
            limit = rng.choice([0, 1, 3])
            filtered = [message for message in expected if message["agent_name"] == agent_name]
            fetched = target.fetch_messages(agent_name, limit)
            assert get_contents(fetched) == get_contents(filtered[::-1][:limit][::-1])


@pytest.mark.parametrize("batch_size", [1, 2])
def test_cache_ignores_inserts_that_a_trigger_discards(channel, batch_size):
    channel.conn.executescript("""
        CREATE TABLE log (content);
        CREATE TRIGGER discard BEFORE INSERT ON messages WHEN NEW.content = 'spam'
        BEGIN INSERT INTO log VALUES (NEW.content); SELECT RAISE(IGNORE); END
    """)
    channel.post("A", "kept")
    for _ in range(2):
        assert get_contents(channel.messages()) == ["kept"]
    channel.post_many([make_message("A", "spam")] * batch_size)
    assert get_contents(channel.messages()) == ["kept"]


@pytest.mark.parametrize("first_call", ["messages", "fetch_messages"])
def test_messages_and_wait_share_one_copy(channel, first_call):
    channel.post_many([make_message("A", "x" * 10_000)] * 100)
    tracemalloc.start()
    getattr(channel, first_call)()
    for _ in range(2):
        count = len(channel.messages())
        channel.post("B", "response")
        assert channel.wait("B", after=count) == make_message("B", "response")
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1_000_000 < size < 1_200_000
    assert channel.messages()[0]["content"] is channel.fetch_messages()[0]["content"]
