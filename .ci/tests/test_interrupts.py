"""SQLite calls that a signal or a finalizer interrupts."""

import itertools
import os
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import (
    ALARM_SCRIPT,
    INTERRUPT_SCRIPT,
    from_either_thread,
    posix_only,
    run_python,
    run_python_silently,
)
from support import execute_sql, get_contents, make_message, read_contents, reject_content

import channels
from channels import SqliteChannel


def test_keyboard_interrupt_after_commit_duplicates_no_post(spy, db):
    def interrupt_main_thread():
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        spy.run_after("INSERT", interrupt_main_thread)

    def hold_lock():
        has_lock.set()
        time.sleep(0.03)  # The main thread starts its post before the worker does.
        pool.submit(channel.post, "A", "worker")
        time.sleep(0.01)

    has_lock = threading.Event()
    with SqliteChannel(db) as channel, ThreadPoolExecutor(2) as pool:
        spy.run_after("INSERT", interrupt_main_thread)
        spy.run_before("LIMIT ?", hold_lock)
        pool.submit(channel.fetch_messages, limit=1)
        has_lock.wait(5)
        with pytest.raises(KeyboardInterrupt):
            channel.post("A", "main")
    assert sorted(read_contents(db)) == ["main", "worker"]


def test_interrupted_queued_post_blocks_no_other_thread(spy, db, clock):
    class Interrupt(BaseException):
        pass

    def raise_interrupt():  # This simulates a gevent timeout, which is raised in a sleep.
        raise Interrupt

    def post_or_record_interrupt(content):
        try:
            channel.post("A", content)
        except Interrupt:
            interrupted.append(content)

    def post_in_thread(content):
        # A blocked daemon thread fails the test without preventing the exit.
        thread = threading.Thread(target=post_or_record_interrupt, args=[content], daemon=True)
        thread.start()
        thread.join(5)

    interrupted = []
    with SqliteChannel(db) as channel:
        clock.on_sleep = raise_interrupt
        # The read holds the connection, so the post stays queued and sleeps before its retry.
        spy.run_before("MAX(id)", lambda: post_in_thread("abandoned"))
        channel.messages()
        post_in_thread("later")
    assert interrupted == ["abandoned"]
    assert read_contents(db) == ["later"]


def test_exit_succeeds_while_daemon_thread_posts(db):
    code = """
        import sqlite3
        class Stuck(sqlite3.Connection):
            def execute(self, statement, *parameters):
                if statement.startswith("INSERT"):
                    os.write(1, b"inside")
                    time.sleep(60)
                return super().execute(statement, *parameters)
        class Owner:
            def __del__(self):
                self.channel.close()
                self.write(1, b" closed")
        connect = sqlite3.connect
        sqlite3.connect = lambda *args, **options: connect(*args, factory=Stuck, **options)
        owner = Owner()
        owner.channel = SqliteChannel(sys.argv[1])
        owner.write = os.write
        owner.cycle = owner
        threading.Thread(target=owner.channel.post, args=("A", "x"), daemon=True).start()
        time.sleep(0.2)
        import gc; gc.collect()
        del owner
    """
    assert run_python(code, db) == "inside closed"


@from_either_thread
@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_reentrant_post_is_stored_at_any_line(db, caller, clears, batch_size, monkeypatch):
    def take_turn_with_post_at(target):
        lines = itertools.count()

        def trace_lines(frame, event, arg):
            if event == "line" and next(lines) == target:
                if clears:
                    channel.clear()
                channel.post("A", "reentrant")
                assert "reentrant" in get_contents(channel.messages())
            return trace_lines if frame.f_code.co_filename == channels.__file__ else None

        sys.settrace(trace_lines)
        try:
            channel.post_many([make_message("A", "outer")] * batch_size)
            channel.messages()
        finally:
            sys.settrace(None)
        return next(lines) > target

    monkeypatch.setattr(channels, "_THREAD_TIMEOUT", 0.001)
    with SqliteChannel(db) as channel:
        for target in itertools.count():
            channel.clear()
            channel.post("A", "first")
            channel.messages()
            if not caller(lambda target=target: take_turn_with_post_at(target)):
                break
            assert get_contents(channel.messages()) == read_contents(db)
            outer = ["outer"] * batch_size
            expected = [[], outer] if clears else [["first", *outer]]
            assert sorted(read_contents(db)) in [[*others, "reentrant"] for others in expected]
    assert target > 50


@posix_only
@pytest.mark.parametrize("in_memory", [False, True])
def test_signal_handler_can_post(db, in_memory):
    code = """
        import signal
        channel = SqliteChannel(sys.argv[1])
        handled = []
        def handle_signal(*args):
            channel.post("handler", len(handled))
            handled.append(signal.setitimer(signal.ITIMER_REAL, 0.001 if is_running else 0))
        is_running = True
        signal.signal(signal.SIGALRM, handle_signal)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        for index in range(300):
            channel.post_many([{"agent_name": "main", "content": index}] * (1 + index % 2))
            channel.messages()
        is_running = False
        time.sleep(0.05)
        print(len(handled), *[message["content"] for message in channel.messages()])
    """
    handled, *contents = run_python(code, ":memory:" if in_memory else db).split()
    assert len(contents) == 450 + int(handled) > 450
    assert in_memory or contents == read_contents(db)


def test_finalizer_can_post_during_worker_post(db):
    code = """
        import gc
        channel = SqliteChannel(sys.argv[1])
        class Owner:
            def __del__(self):
                channel.post("A", "goodbye")
        def post_repeatedly():
            for index in range(90):
                gc.disable()
                gc.collect(0)
                owner = Owner()
                owner.cycle = owner
                del owner
                # With no spare lists to reuse, each new one can start the collector. The threshold
                # selects which one does.
                allocations.extend([] for _ in range(99))
                gc.set_threshold(gc.get_count()[0] + index % 30)
                gc.enable()
                channel.post("A", "hello")
        allocations = []
        thread = threading.Thread(target=post_repeatedly)
        thread.start()
        thread.join()
        gc.collect()
    """
    run_python_silently(code, db)
    assert sorted(read_contents(db)) == ["goodbye"] * 90 + ["hello"] * 90


@posix_only
def test_keyboard_interrupt_never_leaves_lock_held(db):
    code = """
        channel = SqliteChannel(sys.argv[1])
        channel.post("A", "first")
        interrupt_repeatedly(3000, lambda: channel.fetch_messages(limit=1))
        interrupt_repeatedly(300, lambda: channel.post("A", "maybe"))
        thread = threading.Thread(target=channel.post, args=("A", "last"), daemon=True)
        thread.start()
        thread.join(10)
    """
    run_python(code, db, before=INTERRUPT_SCRIPT)
    assert read_contents(db)[-1] == "last"


@posix_only
@pytest.mark.parametrize(
    "call", ["c.messages()", "c.post('A', 'x')", "SqliteChannel(c.path)", "c.list_conversations(p)"]
)
def test_signal_handler_timeout_reaches_the_caller(db, call):
    code = f"""
        c = SqliteChannel(p := sys.argv[1])
        print(count_lost_alarms(300, lambda: {call}, max_delay=0.001))
    """
    assert run_python(code, db, before=ALARM_SCRIPT) == "0"


def test_reentrant_post_succeeds_during_query_after_external_write(spy, db, fast_clock):
    def post_reentrantly():
        execute_sql(db, "INSERT INTO messages VALUES (NULL, 'default', 'A', 'external', '')")
        channel.post("A", "reentrant")

    with SqliteChannel(db) as channel:
        channel.post_many([make_message("A", "old")] * 3)
        spy.run_after("MAX(id)", post_reentrantly)
        assert get_contents(channel.messages()) == ["old"] * 3
        assert get_contents(channel.messages()) == ["old"] * 3 + ["external", "reentrant"]
    assert os.listdir(Path(db).parent) == ["chat.db"]


def test_failed_reentrant_post_does_not_affect_outer_post(spy, db):
    def post_reentrantly():
        with pytest.raises(sqlite3.IntegrityError):
            channel.post("A", "invalid")

    with SqliteChannel(db) as channel:
        reject_content(channel, "invalid")
        spy.run_after("INSERT", post_reentrantly)
        channel.post("A", "outer")
    assert not spy.hooks
    assert read_contents(db) == ["outer"]
