"""The PostgreSQL channel beside this file, on two servers behind nginx."""

import glob
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress

import psycopg
import pytest
from postgres_channel import TABLE, PostgresChannel
from support import (
    AUTH,
    ROOT,
    find_free_port,
    get_contents,
    get_readme_block,
    run_in_threads,
    start_process,
    wait_for_port,
)

from channels import HttpChannel, HTTPError

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log nginx.log;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    upstream channels { server 127.0.0.1:%d; server 127.0.0.1:%d; }
    server {
        listen 127.0.0.1:%d;
        client_max_body_size 16m;
        location / { proxy_pass http://channels; }
    }
}
"""
DELAY_TRIGGER = """
CREATE FUNCTION delay_insert() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(0.5); RETURN NEW; END';
CREATE TRIGGER delay_insert AFTER INSERT ON messages
    FOR EACH ROW WHEN (NEW.content = 'slow') EXECUTE FUNCTION delay_insert();
"""


@pytest.fixture(autouse=True)
def postgres(directory, monkeypatch):
    shutil.copy(ROOT / ".ci/integration/postgres_channel.py", directory)
    programs = max(glob.glob("/usr/lib/postgresql/*/bin"))
    user = "postgres" if os.getuid() == 0 else None  # PostgreSQL does not run as root.
    with tempfile.TemporaryDirectory() as home:
        if user:
            shutil.chown(home, user)

        def run_pg_ctl(*arguments):
            command = [f"{programs}/pg_ctl", "-s", "-D", f"{home}/data", *arguments]
            subprocess.run(command, user=user, cwd=home, check=True)

        monkeypatch.setenv("PGHOST", home)
        monkeypatch.setenv("PGUSER", "postgres")
        run_pg_ctl("initdb", "-o", "-A trust -U postgres --no-sync")
        run_pg_ctl("start", "-l", f"{home}/log", "-o", f"-h '' -k {home}")
        try:
            with psycopg.connect() as connection:
                connection.execute(TABLE)
            yield
        finally:
            run_pg_ctl("stop", "-m", "immediate")


def test_postgres_channel_passes_the_contract(directory):
    shutil.copy(ROOT / "test_channels.py", directory)
    (directory / "test_mine.py").write_text(
        get_readme_block("class TestMine")
        .replace("memory", "postgres")
        .replace("Memory", "Postgres")
    )
    output = subprocess.check_output([sys.executable, "-m", "pytest", "test_mine.py"], text=True)
    assert "17 passed" in output


def test_fast_post_is_ordered_after_slow_one():
    with PostgresChannel("c") as slow, PostgresChannel("c") as fast:
        fast.db.execute(DELAY_TRIGGER)
        posting = threading.Thread(target=slow.post, args=("A", "slow"))
        posting.start()
        select_sleeping = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        while posting.is_alive():
            if fast.db.execute(select_sleeping).rowcount:
                break
        fast.post("A", "fast")
        contents = get_contents(fast.messages())
        posting.join()
    assert contents == ["slow", "fast"]


def test_four_servers_fit_in_default_connection_limit():
    ports = [find_free_port() for _ in range(4)]

    def post_messages(index):
        url = f"http://127.0.0.1:{ports[index % 4]}/channels/{index}"
        with HttpChannel(url, AUTH) as channel:
            channel.post("A", index)
            return get_contents(channel.messages())

    with ExitStack() as stack:
        for port in ports:
            stack.enter_context(start_process(sys.executable, "postgres_channel.py", port))
            wait_for_port(port)
        assert run_in_threads(200, post_messages) == [[str(index)] for index in range(200)]


def test_killed_server_loses_no_acknowledged_post(directory):
    *backends, front = ports = [find_free_port() for _ in range(3)]
    (directory / "nginx.conf").write_text(NGINX % tuple(ports))
    url = f"http://127.0.0.1:{front}/channels/shared"
    acknowledged = []
    finished = threading.Semaphore(0)

    def write(agent_name, channel):
        try:
            for index in range(150):
                if (agent_name, index) == (1, 75):
                    killed_server.kill()
                with suppress(HTTPError):
                    channel.post("A", f"{agent_name}-{index}")
                    acknowledged.append(f"{agent_name}-{index}")
        finally:
            finished.release()

    def read(channel):
        previous = []
        for _ in range(8):
            while not finished.acquire(timeout=0.001):
                with suppress(HTTPError):
                    current = channel.messages()
                    prefix = current[: len(previous)]
                    assert prefix == previous, "a post became visible out of order"
                    previous = current

    def write_or_read(index):
        with HttpChannel(url, AUTH) as channel:
            if index:
                write(index, channel)
            else:
                read(channel)

    with ExitStack() as stack:
        for port in backends:
            killed_server = stack.enter_context(
                start_process(sys.executable, "postgres_channel.py", port)
            )
        stack.enter_context(start_process("/usr/sbin/nginx", "-p", directory, "-c", "nginx.conf"))
        for port in ports:
            wait_for_port(port)
        with HttpChannel(url, AUTH) as channel:
            channel.post("A", "first")
            etags = {channel.client.send_request("GET", {}).headers["ETag"] for _ in range(4)}
            assert len(etags) == 1, "the two servers disagree"
        run_in_threads(9, write_or_read)
        contents = get_contents(stack.enter_context(HttpChannel(url, AUTH)).messages())
        assert killed_server.wait(5) == -9
    assert set(acknowledged) <= set(contents)
    assert len(contents) == len(set(contents))
    assert len(acknowledged) >= 8 * 149  # Only a post in flight at the kill may fail.
