"""A SQLite channel works on both sides of a fork."""

import pytest
from helpers import posix_only, run_python
from support import execute_sql, read_contents


@posix_only
@pytest.mark.parametrize("expression", ["channel", "SqliteChannel(path)"])
def test_child_posts_after_parent_closes(db, expression):
    code = f"""
        os.chdir(os.path.dirname(sys.argv[1]))
        channel = SqliteChannel("chat.db")
        memory = SqliteChannel(":memory:")
        path = sys.argv[1]
        os.chdir("/")
        channel.post("parent", "first")
        memory.post("parent", "remembered")
        SqliteChannel(path).messages()  # Never closed.
        started_read_fd, started_write_fd = os.pipe()
        closed_read_fd, closed_write_fd = os.pipe()
        if os.fork() == 0:
            assert not os.path.exists(path + "-wal"), "a connection crossed the fork"
            child_channel = {expression}
            child_channel.post("child", memory.messages()[0]["content"])
            os.write(started_write_fd, b".")
            os.read(closed_read_fd, 1)
            for index in range(20):
                child_channel.post("child", index)
            os._exit(0)
        os.close(started_write_fd)
        os.read(started_read_fd, 1)
        channel.close()
        os.write(closed_write_fd, b".")
        os.wait()
    """
    run_python(code, db)
    assert read_contents(db) == ["first", "remembered", *map(str, range(20))]


@posix_only
def test_child_posts_after_parent_closes_conn(db):
    code = """
        channel = SqliteChannel(sys.argv[1])
        inherited = channel.conn
        closed_read_fd, closed_write_fd = os.pipe()
        if os.fork() == 0:
            os.read(closed_read_fd, 1)
            channel.post("child", channel.conn is not inherited)
            os._exit(0)
        channel.close()
        os.write(closed_write_fd, b".")
        assert os.wait()[1] == 0
    """
    slow_child = "os.register_at_fork(after_in_child=lambda: time.sleep(0.1))"
    run_python(code, db, before=slow_child)
    assert read_contents(db) == ["True"]


@posix_only
@pytest.mark.parametrize("action", ["fork", "close"])
def test_fork_and_close_wait_for_query_on_conn(db, action):
    code = """
        import signal
        channel = SqliteChannel(sys.argv[1])
        conn = channel.conn
        is_in_query = threading.Event()
        fetched_rows = []
        def delay_row(*row):
            time.sleep(0.02)
            fetched_rows.append(row)
            if len(fetched_rows) == 3:
                is_in_query.set()
        conn.row_factory = delay_row
        query = " UNION ALL ".join(["SELECT 1"] * 8)
        thread = threading.Thread(target=lambda: conn.execute(query).fetchall())
        thread.start()
        is_in_query.wait()
        if sys.argv[2] == "close":
            channel.close()
        elif os.fork() == 0:
            signal.alarm(10)
            channel.post("child", len(fetched_rows))
            os._exit(0)
        else:
            os.wait()
            conn.row_factory = None
            print(*conn.execute("SELECT content FROM messages").fetchone())
        print(len(fetched_rows))
    """
    assert run_python(code, db, action).split() == ["8"] * (2 if action == "fork" else 1)


@posix_only
def test_fork_preserves_transaction_of_parent(db):
    code = """
        channel = SqliteChannel(sys.argv[1])
        channel.conn.execute("PRAGMA cache_size = 1")  # So that its rows reach the WAL early.
        insert = "INSERT INTO messages VALUES (NULL, 'default', 'A', ?, '')"
        channel.conn.executemany(insert, [["x" * 9000]] * 50)
        if os.fork() == 0:
            channel.close()
            os._exit(0)
        os.wait()
        channel.conn.commit()
        print(len(channel.messages()))
    """
    assert run_python(code, db) == "50"
    assert execute_sql(db, "PRAGMA integrity_check") == [("ok",)]


@posix_only
def test_fork_is_safe_while_threads_post(db):
    code = """
        import signal
        channel = SqliteChannel(sys.argv[1])
        def post_messages(agent_name):
            for index in range(100):
                thread_channel = channel if agent_name else SqliteChannel(sys.argv[1])
                thread_channel.post("thread", f"{agent_name}-{index}")
        threads = [threading.Thread(target=post_messages, args=(index,)) for index in range(6)]
        for thread in threads:
            thread.start()
        for index in range(15):
            if os.fork() == 0:
                signal.alarm(20)
                thread = threading.Thread(target=channel.post, args=("child", index))
                thread.start()
                thread.join()
                os._exit(0)
        assert [os.wait()[1] for _ in range(15)] == [0] * 15
        for thread in threads:
            thread.join()
    """
    run_python(code, db)
    expected = [f"{s}-{n}" for s in range(6) for n in range(100)] + [str(n) for n in range(15)]
    assert sorted(read_contents(db)) == sorted(expected)


@posix_only
def test_afollow_works_in_forked_child(db):
    code = """
        import asyncio, signal
        async def read_first():
            return await anext(channel.afollow())
        channel = SqliteChannel(sys.argv[1])
        channel.post("A", "x")
        asyncio.run(read_first())
        if os.fork() == 0:
            signal.alarm(10)
            print(asyncio.run(read_first())["content"], flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code, db) == "x"


@posix_only
@pytest.mark.parametrize("destructor", ["pass", "self.channel.close()", "self.channel.post(1, 2)"])
def test_fork_succeeds_while_a_reader_collects_a_channel_on_another_file(db, destructor):
    code = f"""
        import gc, signal, sqlite3
        class Collecting(sqlite3.Connection):
            def execute(self, statement, *parameters):
                if "CAST" in statement:
                    is_reading.set()
                    time.sleep(0.2)  # Meanwhile the fork acquires the lock of the other file.
                    gc.collect()
                return super().execute(statement, *parameters)
        class Owner:
            def __del__(self):
                {destructor}
        signal.alarm(10)
        gc.disable()
        connect = sqlite3.connect
        is_reading = threading.Event()
        sqlite3.connect = lambda *args, **options: connect(*args, factory=Collecting, **options)
        owner = Owner()
        owner.channel, owner.cycle = SqliteChannel(sys.argv[1] + ".other"), owner
        del owner
        reader = threading.Thread(target=SqliteChannel(sys.argv[1]).messages)
        reader.start()
        is_reading.wait()
        if os.fork() == 0:
            os._exit(0)
        reader.join()
        print(os.wait()[1])
    """
    assert run_python(code, db) == "0"
    assert read_contents(db + ".other") == (["2"] if "post" in destructor else [])
