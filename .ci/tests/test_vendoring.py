"""The module works where people copy it: renamed, with sections deleted, or on a small Python."""

import pytest
from helpers import hide_modules, needs_lazy_imports, run_python
from support import AUTH, SUBSETS, extract_sections, read_contents

PUBLIC_NAMES = {
    "Contract": "Channel",
    "SQLite": "SqliteChannel",
    "HTTP": "HttpChannel",
    "Server": "make_server",
    "Command line": "main",
}
TURN_SCRIPT = """
def take_turn(channel):
    with channel:
        channel.post("A", "hello")
        channel.post("A", "again")
        print(len(channel.messages()))
"""


def test_import_loads_no_slow_module():
    heavy = "{'sqlite3', 'ssl', 'socket', 'http.server', 'httpx', 'argparse', 'asyncio'}"
    assert run_python(f"print({heavy} & set(sys.modules))") == "set()"


def test_channel_works_without_the_other_channels_modules(db, spec_server):
    no_network = hide_modules("_socket", "_ssl", "select")
    sqlite_code = TURN_SCRIPT + "take_turn(SqliteChannel(sys.argv[1]))"
    assert run_python(sqlite_code, db, before=no_network) == "2"
    no_sqlite = hide_modules("_sqlite3", "_ssl", "_hashlib")
    http_code = TURN_SCRIPT + "take_turn(HttpChannel(sys.argv[1]))"
    assert run_python(http_code, spec_server.url, before=no_sqlite) == "2"


def test_module_works_without_fork_poll_or_fcntl(db):
    remove = """
import select
for module, name in (os, "fork"), (os, "register_at_fork"), (select, "poll"), (select, "epoll"):
    vars(module).pop(name, None)
"""
    code = """
take_turn(SqliteChannel(sys.argv[1]))
server = make_server(sys.argv[1], token="t", port=0)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{server.server_port}/channels/default"
take_turn(HttpChannel(url, {"Authorization": "Bearer t"}))
"""
    output = run_python(TURN_SCRIPT + code, db, before=remove + hide_modules("fcntl"))
    assert output.split() == ["2", "4"]


@needs_lazy_imports
def test_module_works_without_fcntl_if_every_import_is_lazy(db):
    before = hide_modules("fcntl") + "; sys.set_lazy_imports('all')"
    code = TURN_SCRIPT + "take_turn(SqliteChannel(sys.argv[1]))"
    assert run_python(code, db, before=before) == "2"


def test_module_works_without_effective_ids_or_links(db):
    remove = """
def access(path, mode, effective_ids=False, real=os.access):
    if effective_ids:
        raise NotImplementedError("access: effective_ids unavailable on this platform")
    return real(path, mode)
os.access, os.supports_effective_ids = access, set()
del os.link
"""
    code = """
take_turn(SqliteChannel(":memory:"))
take_turn(SqliteChannel(sys.argv[1]))
SqliteChannel(sys.argv[1]).backup(sys.argv[1] + ".copy")
take_turn(SqliteChannel(sys.argv[1] + ".copy"))
"""
    assert run_python(TURN_SCRIPT + code, db, before=remove).split() == ["2", "2", "4"]


@pytest.mark.parametrize("sections", SUBSETS, ids="+".join)
def test_subset_works_renamed_beside_the_original(tmp_path, server, db, sections):
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor/chat.py").write_text(extract_sections(*sections), "utf-8")
    code = f"""
import pickle
sys.path.insert(0, {str(tmp_path)!r})
from vendor import chat
assert all(hasattr(chat, name) for name in chat.__all__)
with SqliteChannel({db!r}) as original:
    opened = []
    if "SqliteChannel" in chat.__all__:
        opened.append(chat.SqliteChannel({db!r}))
    if "HttpChannel" in chat.__all__:
        opened.append(chat.HttpChannel("{server.url}/channels/default", {AUTH!r}))
        assert type(pickle.loads(pickle.dumps(chat.ConnectError("x")))) is chat.ConnectError
    for channel in opened:
        with pickle.loads(pickle.dumps(channel)) as second_channel:
            second_channel.post("B", "x")
        assert channel.wait("B", after=0, timeout=5)["content"] == "x"
        assert list(channel.follow(timeout=0)) == original.messages()
        channel.clear()
        take_turn(channel)
print(*chat.__all__)
"""
    names = set(run_python(TURN_SCRIPT + code).split())
    for section, name in PUBLIC_NAMES.items():
        assert (name in names) == (section in sections)
    assert read_contents(db) == (["hello", "again"] if sections[1:] else [])
