"""Each release beside this version: its files, its clients and its servers."""

import random

import pytest
from support import (
    ANY_PORT,
    AUTH,
    TEXTS,
    encode_transcript,
    execute_sql,
    import_revision,
    make_message,
    run_server,
)

import channels


@pytest.fixture(params=["14b4f34", "983010e", "bb647e3", "3c21ae5", "5cfd4d6"])
def released(request, directory):
    return import_revision(request.param, directory)


def test_released_database_opens_completely(released):
    with released.SqliteChannel("chat.db", "é") as old:
        old.post_many(make_message(text, text) for text in TEXTS)
        rows = old.fetch_messages()
    with channels.SqliteChannel("chat.db", "é") as new:
        assert new.fetch_messages() == rows
        assert len(rows) == len(TEXTS)


@pytest.mark.parametrize("order", [1, -1])
def test_clients_and_servers_work_across_versions(released, order):
    client, host = [released, channels][::order]
    with run_server(host.make_server("chat.db", **ANY_PORT)) as server:
        with client.HttpChannel(server.url + "/channels/c", AUTH) as channel:
            for count, text in enumerate(TEXTS, 1):
                channel.post("A", text)
                expected = [make_message("A", text) for text in TEXTS[:count]]
                assert channel.messages() == channel.messages() == expected
            assert len(list(channel.follow(after=2, timeout=0.1))) == len(TEXTS) - 2
            channel.clear()
            assert channel.messages() == []


def test_import_converts_every_timestamp_that_the_release_converts(directory, capsys):
    rng = random.Random(1)
    parts = [
        ["2024-01-31", "2024/1/5", "2024-2/30", "20240131", "Wed, 31 jan 2024", "5 Sept 2024", ""],
        ["T", " ", "t", "  ", "T ", ""],
        ["10:00", "9:05:07", "1000", "100007", "24:00:00", "23:59:60", "10:0007", "1701011200", ""],
        [".5", ",123", "123", "", "", ""],
        ["Z", " UTC", "gmt", "+02", " -05:30", "GMT+0100", "+00:00", " PM", "", ""],
    ]
    timestamps = sorted({"".join(map(rng.choice, parts)) for _ in range(20_000)} - {""})
    items = [{**make_message("A", "x"), "created_at": timestamp} for timestamp in timestamps]
    (directory / "saved.json").write_bytes(encode_transcript(items))
    query = "SELECT created_at FROM messages"
    assert import_revision("3c21ae5", directory).main(["import", "old.db", "saved.json"]) == 0
    assert channels.main(["import", "new.db", "saved.json"]) == 0
    assert execute_sql("new.db", query) == execute_sql("old.db", query)
