"""What every writer of checkpoints needs."""

import os
from pathlib import Path


def flush(path: Path) -> int:
    """Make a file or a folder outlast a power cut. Returns its size."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        return os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)
