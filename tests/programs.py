"""Run the product as its users do, in a process of its own."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
cpu_ranks = pytest.mark.skipif(
    importlib.util.find_spec("transformer_engine") is not None, reason="Transformer Engine's layers need a GPU"
)


def environment(gpu=True):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables["GLOO_SOCKET_IFNAME"] = "lo"
    return variables if gpu else variables | {"CUDA_VISIBLE_DEVICES": ""}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def python(*arguments, cwd=ROOT, ranks=None, gpu=True):
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch = [*torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"] if ranks else []
    command = [sys.executable, *launch, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(gpu), capture_output=True, text=True, timeout=600)


def succeeds(*arguments, **options):
    done = python(*arguments, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done
