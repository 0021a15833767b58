"""Running Python in other processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from ranks import LOOPBACK

ROOT = Path(__file__).parent.parent


def python(*arguments, cwd=None, **env):
    command, env = [sys.executable, *map(str, arguments)], {**os.environ, **env}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    return result.stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return python(*launcher, *arguments, **LOOPBACK)
