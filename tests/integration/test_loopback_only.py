"""`.ci/loopback-only`, under which CI runs Ray and several ranks."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / ".ci" / "loopback-only"
PROGRAM = """
import os, socket, sys
server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(server.getsockname())
print(os.readlink("/proc/self/ns/net"), len(open("/proc/net/route").readlines()[1:]), sys.argv[1])
sys.exit(7)
"""


@pytest.mark.linux
def test_a_command_gets_loopback_and_no_route():
    command = [SCRIPT, sys.executable, "-c", PROGRAM, "two words"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 2:
        pytest.skip(done.stderr)
    namespace, rest = done.stdout.split(" ", 1)
    assert (done.returncode, rest) == (7, "0 two words\n")
    assert namespace != str(Path("/proc/self/ns/net").readlink())
