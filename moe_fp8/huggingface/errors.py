"""The error for files that are not what they should be."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class WeightsError(ValueError):
    """Its message is all that a user needs."""


@contextlib.contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """A damaged file can make a parser raise almost anything."""
    try:
        yield
    except WeightsError:
        raise
    except Exception as error:
        raise WeightsError(f"Cannot {action} {path}: {getattr(error, 'strerror', None) or repr(error)}.") from error
