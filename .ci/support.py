"""What the tests and the benchmarks under .ci share. As a script, it runs one of the servers.

This is the only module here that imports from test_channels.py.
"""

import atexit
import importlib.util
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import channels
from test_channels import (  # noqa: F401
    ANY_PORT,
    AUTH,
    MESSAGE,
    TEXTS,
    TIMESTAMP_PATTERN,
    TOKEN,
    ChannelContract,
    ListChannel,
    SpecHandler,
    capture_http_error,
    channel,
    clean_environment,
    cli,
    collect_messages,
    db,
    encode_transcript,
    execute_sql,
    get_contents,
    make_message,
    make_spec_server,
    parse_json_lines,
    read_contents,
    reject_content,
    remove_timestamps,
    run_in_threads,
    run_server,
    send_request,
    server,
    spec_server,
    unreachable_url,
)

TEXT = "".join(random.Random(0).choices("abcdefghij klmnop, qrstuv.", k=1000))
SECTIONS = "Contract", "SQLite", "HTTP", "Server", "Command line"
SUBSETS = [("Contract", "HTTP"), *(SECTIONS[:count] for count in range(1, 6))]


def make_messages(count, content=TEXT):
    return [make_message(f"Agent-{index % 4}", content) for index in range(count)]


def import_swarms():
    # Without these, swarms sends telemetry and litellm downloads a price list.
    os.environ.update(SWARMS_TELEMETRY_ON="false", LITELLM_LOCAL_MODEL_COST_MAP="True")
    os.environ["WORKSPACE_DIR"] = workspace = tempfile.mkdtemp()  # The default is in the checkout.
    atexit.register(shutil.rmtree, workspace)
    import swarms

    return swarms


def import_revision(revision, directory):
    """Import channels.py as of a git `revision`, from a copy in `directory`."""
    path = Path(directory, "released.py")
    path.write_bytes(subprocess.check_output(["git", "show", f"{revision}:channels.py"], cwd=ROOT))
    spec = importlib.util.spec_from_file_location("released", path)
    module = sys.modules["released"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def extract_sections(*names):
    """Return the source of channels.py with only its header and the sections in `names`."""
    header, *sections = re.split(r"(?m)^(?=# --- )", (ROOT / "channels.py").read_text("utf-8"))
    return header + "".join(text for text in sections if text.split("---")[1].strip() in names)


def get_readme_block(marker):
    """Return the one code block of the README that contains `marker`."""
    blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"))
    (block,) = [block for block in blocks if marker in block]
    return block


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for_port(port):
    for _ in range(400):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise TimeoutError(f"nothing listens on port {port}")


@contextmanager
def start_process(*command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as child:
        try:
            yield child
        finally:
            child.terminate()


@contextmanager
def start_server(server_type, database=None, revision=None):
    """Run the "spec" server, its "keep-alive" variant or the "built-in" one in a new process."""
    command = sys.executable, __file__, server_type, database, revision or ""
    with start_process(*command, stdout=subprocess.PIPE) as child:
        child.url = f"http://localhost:{int(child.stdout.readline())}"
        yield child


def serve_forever(server_type, database, revision):
    class KeepAliveHandler(SpecHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True
        wbufsize = -1

    if server_type == "built-in":
        module = import_revision(revision, Path(database).parent) if revision else channels
        http_server = module.make_server(database, **ANY_PORT)
    else:
        http_server = make_spec_server(SpecHandler if server_type == "spec" else KeepAliveHandler)
    print(http_server.server_port, flush=True)
    http_server.serve_forever()


if __name__ == "__main__":
    serve_forever(*sys.argv[1:])
