"""A post is on disk when it returns."""

import os
from pathlib import Path

from helpers import make_script, posix_only, run_python, start_python
from support import make_message, read_contents

from channels import SqliteChannel


def test_commits_are_synced_despite_build_defaults(spy, db):
    with SqliteChannel(db) as channel:
        assert channel.conn.execute("PRAGMA busy_timeout").fetchall() == [(30000,)]
        assert len(spy.connections) == 2
        for connection in spy.connections:
            assert connection.execute("PRAGMA synchronous").fetchall() == [(2,)]
            assert connection.execute("PRAGMA fullfsync").fetchall() == [(1,)]


def test_sigkill_loses_no_acknowledged_post(db):
    code = """
        channel = SqliteChannel(sys.argv[1])
        def post_messages(agent_name):
            for index in range(10000):
                channel.post("A", f"{agent_name}-{index}")
                os.write(1, f"{agent_name}-{index}\\n".encode())
        for agent_name in range(4):
            threading.Thread(target=post_messages, args=(agent_name,)).start()
        post_messages("main")
    """
    with start_python(*make_script(code), db) as child:
        acknowledged = [child.stdout.readline() for _ in range(300)]
        child.kill()
        acknowledged += child.stdout.readlines()
    assert {line.decode().strip() for line in acknowledged} <= set(read_contents(db))


@posix_only
def test_post_raises_on_full_disk_and_recovers(db):
    code = """
        import resource, sqlite3
        channel = SqliteChannel(sys.argv[1])
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        channel.messages()
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limit[1]))
        try:
            for count in range(100):
                channel.post("A", "x" * 10_000)
        except sqlite3.OperationalError:
            assert len(channel.messages()) == count
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
            channel.post("A", "room again")
            print(count)
    """
    count = int(run_python(code, db))
    assert read_contents(db) == ["x" * 10_000] * count + ["room again"]


def test_clear_overwrites_content(spy, db):
    with SqliteChannel(db) as channel:
        channel.post("A", "secret" * 5000)
    with SqliteChannel(db) as channel:
        channel.clear()
    assert b"secret" not in Path(db).read_bytes()


def test_wal_shrinks_after_large_commit(channel, db):
    channel.post_many([make_message("A", "x" * 2**20)] * 20)
    assert os.path.getsize(db + "-wal") > 20 * 2**20
    channel.post("A", "small")
    assert os.path.getsize(db + "-wal") <= 8 * 2**20
