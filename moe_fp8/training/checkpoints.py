"""A job's folder of checkpoints. One gets its name only when all of it is on disk, so a kill loses none."""

import contextlib
import fcntl
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel

from ..disk import flush
from .job import MODEL_KEYS, Job, JobError
from .world import from_every_rank, on_first_rank

MANIFEST = "moe_fp8.json"
VERSION = 1
_WHOLE = re.compile(r"step_(\d+)")
_PARTIAL = re.compile(r"step_\d+\.partial")


class Manifest(BaseModel):
    version: int
    step: int
    run: dict[str, Any]  # The job's keys, and what else decides its course.
    files: dict[str, int]  # Sizes in bytes.


class Checkpoint(NamedTuple):
    path: Path
    step: int
    same_ranks: bool  # Whether each rank has the role and the kind of device that it had then.


class _Damaged(Exception):
    pass


def _read_manifest(checkpoint: Path) -> Manifest:
    try:
        fields = json.loads((checkpoint / MANIFEST).read_bytes())
        version = fields["version"]
        manifest = Manifest.model_validate(fields) if version == VERSION else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise _Damaged(f"{MANIFEST} is missing or malformed") from None
    if manifest is None:
        raise JobError(f"save: {checkpoint} has version {version}, and this moe-fp8 reads version {VERSION}.")
    for name, size in manifest.files.items():
        if not (checkpoint / name).is_file():
            raise _Damaged(f"{name} is missing")
        if (found := (checkpoint / name).stat().st_size) != size:
            raise _Damaged(f"{name} has {found} bytes instead of {size}")
    return manifest


def newest_first(folder: Path) -> list[Path]:
    steps = {entry: int(match[1]) for entry in folder.iterdir() if (match := _WHOLE.fullmatch(entry.name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def changes_since(then: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """By key, in words. A key that is newer than the stored job had its default then."""
    saved = Job().model_dump(mode="json") | then
    return {key: f"{key} was {saved.get(key)} and is {value}" for key, value in now.items() if saved.get(key) != value}


def checkpoint_to_read(path: Path, job: Job) -> Checkpoint:
    """A checkpoint, or the newest in a folder. Nothing is locked or tidied, so its job may be running."""
    try:
        path = next(iter(newest_first(path)), path)
        manifest = _read_manifest(path)
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}.") from None
    except _Damaged as fault:
        raise JobError(f"{path} is no whole checkpoint of `moe-fp8 train`: {fault}.") from None
    if conflicts := changes_since(manifest.run, job.model_dump(mode="json", include=set(MODEL_KEYS))):
        raise JobError(f"{path} holds another model: {'; '.join(conflicts.values())}.")
    return Checkpoint(path, manifest.step, same_ranks=False)


class CheckpointFolder:
    """All ranks make the same calls. The first keeps the folder in order, and calls `tell` with what it finds."""

    def __init__(self, path: Path, job: Job, data_bytes: int, tell: Callable[[str], None]) -> None:
        self.path, self.job, self.tell = path.expanduser(), job, tell
        self.run = job.model_dump(mode="json") | {
            "ranks": torch.distributed.get_world_size(),
            "device": "cuda" if torch.cuda.is_available() else "cpu",
            "data_bytes": data_bytes,
        }
        self._lock = contextlib.ExitStack()

    def __enter__(self) -> "CheckpointFolder":
        probe = self._once(self._claim)
        visible = from_every_rank((self.path / probe).is_dir())
        self._once((self.path / probe).rmdir)
        if not all(visible):
            raise JobError(f"save: rank {visible.index(False)} does not see rank 0's {self.path}. All must share it.")
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.close()

    def newest(self) -> Checkpoint | None:
        """The checkpoint to resume from, once it is known to fit the job."""
        return self._once(self._find_newest)

    def is_due(self, step: int) -> bool:
        return step % self.job.save_interval == 0 or step == self.job.steps

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """An empty folder for all ranks to fill. It becomes a checkpoint when they have all left the block."""
        partial = self.path / f"step_{step:07}.partial"
        self._once(partial.mkdir)
        yield partial
        torch.distributed.barrier()
        self._once(lambda: self._commit(partial, step))

    def _once(self, action: Callable[[], Any]) -> Any:
        def explained() -> Any:
            try:
                return action()
            except OSError as error:
                raise JobError(f"save: cannot use {error.filename or self.path}: {error.strerror}.") from None

        return on_first_rank(explained)

    def _claim(self) -> str:
        """Returns the name of a new folder, by which the other ranks can tell that they see the same disk."""
        if (self.path / MANIFEST).exists():
            raise JobError(f"save: {self.path} is one checkpoint. Name the folder that holds it.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = self._lock.enter_context((self.path / ".lock").open("w"))
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise JobError(f"save: another running job is using {self.path}.") from None
        except OSError as error:  # Some cluster file systems are mounted without locks.
            self.tell(f"Cannot lock {self.path} ({error.strerror}), so a second job in it would go unnoticed.")
        for entry in self.path.iterdir():
            if _PARTIAL.fullmatch(entry.name):
                shutil.rmtree(entry)
        return Path(tempfile.mkdtemp(prefix=".probe", dir=self.path)).name

    def _find_newest(self) -> Checkpoint | None:
        damaged: dict[Path, str] = {}
        for path in newest_first(self.path):
            try:
                manifest = _read_manifest(path)
            except _Damaged as fault:
                damaged[path] = f"{path} is damaged: {fault}."
                continue
            checkpoint = self._accept(path, manifest)
            for other, fault_found in damaged.items():  # The run will need their names again.
                names = (other.with_suffix(f".damaged{number or ''}") for number in itertools.count())
                aside = other.rename(next(name for name in names if not name.exists()))
                self.tell(f"{fault_found} It is now {aside.name}.")
            return checkpoint
        if damaged:
            raise JobError(f"save: {' '.join(damaged.values())} There is no whole checkpoint to resume from.")
        self.tell(f"No checkpoint in {self.path}: starting at step 1.")
        return None

    def _accept(self, path: Path, manifest: Manifest) -> Checkpoint:
        changes = changes_since(manifest.run, self.run)
        if conflicts := [changes[key] for key in MODEL_KEYS if key in changes]:
            raise JobError(f"save: {path} holds another model: {'; '.join(conflicts)}. Choose another folder.")
        if manifest.step >= self.job.steps:
            self.tell(f"{path} has reached step {manifest.step}. Raise steps to train on.")
        else:
            self.tell(" ".join([f"Resuming from {path}.", *(f"{change}." for change in changes.values())]))
        moved = any(key in ("ranks", "device") or key.endswith("_parallel_size") for key in changes)
        return Checkpoint(path, manifest.step, same_ranks=not moved)

    def _commit(self, partial: Path, step: int) -> None:
        files = {file.name: flush(file) for file in sorted(partial.iterdir())}
        manifest = Manifest(version=VERSION, step=step, run=self.run, files=files)
        (partial / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
        flush(partial / MANIFEST)
        flush(partial)
        partial.rename(partial.with_suffix(""))
        flush(self.path)
        if self.job.keep_checkpoints:
            for old in newest_first(self.path)[self.job.keep_checkpoints :]:
                shutil.rmtree(old.rename(old.with_suffix(".partial")))
