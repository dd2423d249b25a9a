"""A channel in PostgreSQL, which lets several servers share one store.

    python postgres_channel.py PORT

It needs psycopg, the usual PG* variables, CHANNELS_TOKEN, and the table below.
"""

import os
import sys

import psycopg

from channels import Channel, make_server

TABLE = """CREATE TABLE messages (
    id bigserial, channel text, agent_name bytea, content bytea, PRIMARY KEY (channel, id)
)"""


def encode_text(value):
    """Apply rules 4 and 5. The result is bytes because a text column rejects NUL."""
    return (value if isinstance(value, str) else str(value)).encode()


class PostgresChannel(Channel):
    def __init__(self, name):
        self.name = name
        self.db = psycopg.connect(autocommit=True)

    def post(self, agent_name, content):
        # The lock lasts until the commit, so posts become visible in the order of their ids.
        sql = """INSERT INTO messages (channel, agent_name, content)
                 SELECT %s, %s, %s FROM pg_advisory_xact_lock(hashtext(%s))"""
        self.db.execute(sql, [self.name, encode_text(agent_name), encode_text(content), self.name])

    def messages(self):
        sql = "SELECT agent_name, content FROM messages WHERE channel = %s ORDER BY id"
        rows = self.db.execute(sql, [self.name])
        return [{"agent_name": a.decode(), "content": c.decode()} for a, c in rows]

    def clear(self):
        self.db.execute("DELETE FROM messages WHERE channel = %s", [self.name])

    def close(self):
        super().close()
        self.db.close()


if __name__ == "__main__":
    token = os.environ["CHANNELS_TOKEN"]
    port = int(sys.argv[1])
    make_server(PostgresChannel, token=token, port=port).serve_forever()
