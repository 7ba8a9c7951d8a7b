"""Text to train on. A token is a byte, and files are memory-mapped, so their size does not matter."""

import functools
import math
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from .job import JobError

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def library_sources() -> list[Path]:
    """The running Python's standard library: real text that every machine has."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in root.iterdir() if path.is_dir() and path.name not in _NOT_LIBRARY]
    files = [*root.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]
    return sorted(
        file for file in files if _NOT_LIBRARY.isdisjoint(file.relative_to(root).parts) and file.stat().st_size
    )


def _files_under(path: Path) -> list[Path]:
    """The files that hold any text. Hidden ones in a folder, such as `.git`, are left out."""
    files = [path]
    if path.is_dir():
        visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
        files = sorted(file for file in visible if file.is_file())
    if not (files := [file for file in files if file.stat().st_size]):
        raise JobError(f"data: {path} holds no text.")
    return files


@functools.lru_cache(maxsize=256)  # Each map holds a file descriptor.
def _mapped(file: Path) -> np.ndarray:
    return np.memmap(file, dtype=np.uint8, mode="r")


class Corpus:
    """Files, or all files under folders, read as one run of bytes. With none, Python's own library."""

    def __init__(self, paths: Sequence[Path], shortest: int) -> None:
        try:
            self.files = [file for path in paths for file in _files_under(path.expanduser())] or library_sources()
            self.ends = np.cumsum([len(_mapped(file)) for file in self.files], dtype=np.int64)
        except OSError as error:
            raise JobError(f"data: cannot read {error.filename}: {error.strerror}.") from None
        self.size = int(self.ends[-1])
        if self.size < shortest:
            raise JobError(f"data holds {self.size} bytes, but one sequence takes {shortest} (seq_length + 1).")

    def read(self, start: int, length: int) -> np.ndarray:
        pieces = []
        while length:
            index = int(np.searchsorted(self.ends, start, side="right"))
            pieces.append(_mapped(self.files[index])[start - self.ends[index] :][:length])
            start, length = start + len(pieces[-1]), length - len(pieces[-1])
        return np.concatenate(pieces)

    def sample(self, shape: tuple[int, ...], seed: tuple[int, ...], part: int = 0) -> torch.Tensor:
        """Tokens whose last dimension is a random stretch of the text.

        A seed stands for one series of stretches, and parts 0, 1 and so on follow each other in it.
        """
        count = math.prod(shape[:-1])
        starts = np.random.default_rng(seed).integers(self.size - shape[-1] + 1, size=(part + 1) * count)[-count:]
        return self.stretches(starts, shape[-1]).view(shape)

    def stretches(self, starts: np.ndarray, length: int) -> torch.Tensor:
        """Tokens, as [*starts.shape, length]."""
        tokens = np.stack([self.read(int(start), length) for start in starts.flat])
        return torch.from_numpy(tokens).long().view(*starts.shape, length)
