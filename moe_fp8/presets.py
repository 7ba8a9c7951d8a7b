"""Let a name stand for a format, a recipe or an activation."""

from collections.abc import Mapping
from typing import TypeVar

Preset = TypeVar("Preset")


def look_up(value: str | Preset, presets: Mapping[str, Preset], kind: type[Preset]) -> Preset:
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and value.lower() in presets:
        return presets[value.lower()]
    raise ValueError(f"Unknown {kind.__name__.lower()} {value!r}. Choose from: {', '.join(presets)}.")
