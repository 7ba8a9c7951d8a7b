"""Keep the nodes of a job out of each other's compiled kernels."""

import os
import socket
from pathlib import Path

from triton import knobs


def separate_nodes() -> None:
    """Triton's cache is in the home folder, which nodes often share, and it publishes a file by renaming it.

    That is safe among one node's ranks. On a network file system, it pulls the file from under another node's reader.
    """
    under_torchrun, under_slurm = (int(os.environ.get(name, 1)) for name in ("GROUP_WORLD_SIZE", "SLURM_NNODES"))
    if max(under_torchrun, under_slurm) > 1:
        os.environ.setdefault("TRITON_CACHE_DIR", str(Path(knobs.cache.dir, f"node-{socket.gethostname()}")))
