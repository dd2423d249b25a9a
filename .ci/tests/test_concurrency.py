"""Threads and processes share one database."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from helpers import posix_only, run_python, start_posts, wait_until
from support import execute_sql, read_contents, reject_content, run_in_threads

from channels import SqliteChannel


def test_post_waits_for_lock_while_reads_continue(channel, db):
    assert not channel.conn.in_transaction  # Opening `conn` must not affect the result.
    with closing(sqlite3.connect(db)) as other, ThreadPoolExecutor() as pool:
        other.execute("BEGIN IMMEDIATE")
        posting = pool.submit(channel.post, "A", "delayed")
        time.sleep(0.1)
        assert channel.messages() == []
        assert not posting.done()
        other.rollback()
        posting.result()
    assert read_contents(db) == ["delayed"]


def test_post_raises_after_30_seconds_of_lock_contention(channel, db, fast_clock):
    def post(_):
        start = time.monotonic()
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            channel.post("A", "never")
        return time.monotonic() - start

    with closing(sqlite3.connect(db)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert min(run_in_threads(8, post)) >= 30
    channel.post("A", "later")
    assert read_contents(db) == ["later"]


@posix_only
def test_new_file_is_opened_by_sixteen_processes(tmp_path):
    code = """
        import multiprocessing
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(16)
        def open_and_post():
            for index in range(10):
                barrier.wait(30)
                with SqliteChannel(f"{sys.argv[1]}/{index}.db") as channel:
                    channel.post("A", "here")
        children = [context.Process(target=open_and_post) for _ in range(16)]
        for child in children:
            child.start()
        for child in children:
            child.join()
            assert child.exitcode == 0
    """
    run_python(code, tmp_path)
    assert [len(read_contents(str(tmp_path / f"{index}.db"))) for index in range(10)] == [16] * 10


def test_threads_share_a_commit(spy, db, long_thread_timeout):
    with SqliteChannel(db) as channel, ThreadPoolExecutor(8) as pool:
        spy.run_before("INSERT", lambda: start_posts(pool, channel, range(8)))
        channel.post("A", "first")
        wait_until(lambda: len(read_contents(db)) == 9)
        started = time.monotonic()
    assert spy.count_statements("INSERT") == 2
    assert time.monotonic() - started < 2.5  # No post timed out.


def test_failed_group_commit_fails_only_the_invalid_post(spy, db, long_thread_timeout):
    posting = []
    with SqliteChannel(db) as channel, ThreadPoolExecutor(3) as pool:
        reject_content(channel, "bad")
        spy.run_before(
            "INSERT", lambda: posting.extend(start_posts(pool, channel, ["a", "bad", "b"]))
        )
        channel.post("A", "first")
        assert [post.exception() is None for post in posting] == [True, False, True]
    assert sorted(read_contents(db)) == ["a", "b", "first"]


def test_threads_receive_only_their_own_errors(channel, db):
    reject_content(channel, "bad")

    def post_messages(agent_name):
        for index in range(20):
            if agent_name % 4:
                content = f"{agent_name}-{index}"
                channel.post("A", content)
                assert execute_sql(db, "SELECT 1 FROM messages WHERE content = ?", content)
            else:
                with pytest.raises(sqlite3.IntegrityError):
                    channel.post("A", "bad")

    run_in_threads(16, post_messages)
    expected = [f"{agent}-{index}" for agent in range(16) if agent % 4 for index in range(20)]
    assert sorted(read_contents(db)) == sorted(expected)


def test_post_times_out_behind_another_thread(spy, db, fast_clock):
    posting = []
    with SqliteChannel(db) as channel, ThreadPoolExecutor() as pool:
        spy.run_before(
            "INSERT", lambda: posting.append(pool.submit(channel.post, "A", 2).exception(3))
        )
        channel.post("A", 1)
    assert "locked" in str(posting[0])
    assert read_contents(db) == ["1"]
    assert len(spy.connections) == 1


def test_post_waits_for_transaction_on_conn(channel, db):
    with ThreadPoolExecutor() as pool:
        channel.conn.execute("INSERT INTO messages VALUES (7, 'default', 'A', 'undone', '')")
        (posting,) = start_posts(pool, channel, ["kept"])
        channel.conn.rollback()
        posting.result()
    assert read_contents(db) == ["kept"]


def test_lock_error_mentions_conn(channel, fast_clock):
    channel.conn.execute("BEGIN IMMEDIATE")
    with pytest.raises(sqlite3.OperationalError, match="^database is locked.*`conn`") as caught:
        channel.post("A", "x")
    assert caught.value.sqlite_errorname == "SQLITE_BUSY"
    assert caught.value.sqlite_errorcode == sqlite3.SQLITE_BUSY
