"""A backup is complete or absent."""

import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import make_script, posix_only, run_python, start_python
from support import make_message, read_contents

from channels import SqliteChannel


@posix_only
def test_killed_backup_leaves_no_target(channel, db):
    code = """
        import signal, sqlite3
        def connect(*arguments, real=sqlite3.connect, **options):
            connection = real(*arguments, **options)
            connection.set_progress_handler(lambda: os.kill(os.getpid(), signal.SIGTERM), 1000)
            return connection
        sqlite3.connect = connect
        main(["backup", sys.argv[1], sys.argv[1] + ".copy"])
    """
    channel.post_many([make_message("A", "x" * 1000)] * 2000)
    with start_python(*make_script(code), db) as child:
        assert child.wait(30) == -signal.SIGTERM
    assert not os.path.exists(db + ".copy")
    assert list(Path(db).parent.glob("*.copy.*.part"))


@pytest.mark.parametrize("has_links", [True, False])
def test_backup_never_overwrites_concurrent_target(spy, db, monkeypatch, has_links):
    def raise_permission_error(*paths):
        raise PermissionError("as on FAT")

    if not has_links:
        monkeypatch.setattr(os, "link", raise_permission_error)
    with SqliteChannel(db) as channel:
        channel.post("A", "saved")
        channel.backup(db + ".first")
        spy.run_before("VACUUM", lambda: Path(db + ".second").write_text("external"))
        with pytest.raises(FileExistsError):
            channel.backup(db + ".second")
    assert read_contents(db + ".first") == ["saved"]
    assert Path(db + ".second").read_text() == "external"
    assert len(os.listdir(Path(db).parent)) == 3


def test_backup_blocks_no_post(spy, db):
    with SqliteChannel(db) as channel, ThreadPoolExecutor() as pool:
        spy.run_before("VACUUM", lambda: pool.submit(channel.post, "A", "meanwhile").result(2))
        spy.run_before("INTO ?", lambda: pool.submit(channel.list_conversations, db).result(2))
        channel.backup(db + ".copy")
    assert read_contents(db + ".copy") == ["meanwhile"]


@posix_only
def test_backup_resolves_symlinks_and_syncs(channel, tmp_path, monkeypatch):
    (tmp_path / "disk/today").mkdir(parents=True)
    (tmp_path / "current").symlink_to("disk/today")
    synced = []

    def record_fsync(file):
        synced.append(os.fstat(file if isinstance(file, int) else file.fileno()).st_ino)

    monkeypatch.setattr(os, "fsync", record_fsync)
    channel.post("A", "saved")
    channel.backup(f"{tmp_path}/current/../b.db")
    assert read_contents(str(tmp_path / "disk/b.db")) == ["saved"]
    assert synced == [os.stat(tmp_path / name).st_ino for name in ("disk/b.db", "disk")]


def test_failed_backup_leaves_no_file(spy, db):
    with SqliteChannel(db) as channel, pytest.raises(ZeroDivisionError):
        spy.run_before("VACUUM", lambda: 1 / 0)
        channel.backup(db + ".copy")
    assert os.listdir(Path(db).parent) == ["chat.db"]


def test_backup_rejects_existing_target_before_copying(spy, db):
    Path(db + ".copy").write_text("external")
    with SqliteChannel(db) as channel, pytest.raises(FileExistsError, match="chat.db.copy"):
        channel.backup(db + ".copy")
    assert not spy.count_statements("VACUUM")


@posix_only
def test_backup_on_full_disk_leaves_no_file(db):
    code = """
        import resource, sqlite3
        with SqliteChannel(sys.argv[1]) as channel:
            channel.post_many([{"agent_name": "A", "content": "x" * 10_000}] * 1000)
        with SqliteChannel(sys.argv[1]) as channel:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
            try:
                channel.backup(sys.argv[1] + ".copy")
            except sqlite3.OperationalError as error:
                print(error)
    """
    assert "chat.db.copy" in run_python(code, db)
    assert os.listdir(Path(db).parent) == ["chat.db"]


@posix_only
@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_backup_ignores_only_unsupported_directory_sync(channel, db, monkeypatch, code):
    def fail_on_directory(file):
        if isinstance(file, int):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail_on_directory)
    channel.post("A", "saved")
    with pytest.raises(OSError) if code == errno.EIO else ExitStack():
        channel.backup(db + ".copy")
    assert read_contents(db + ".copy") == ["saved"]
