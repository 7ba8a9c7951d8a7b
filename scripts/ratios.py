"""Set our candidates' figures against their peers'."""

import contextlib
import statistics
from collections.abc import Callable
from typing import Any

Row = dict[str, dict[str, Any]]  # By candidate.
Results = dict[str, Row]  # By workload.

PEERS = ("te-blockwise", "te-tensorwise", "te-delayed", "te-bf16", "torch-bf16")
TE_LAYERS = ("layer-te", "layer-te-padded")


def busy(row: Row, *names: str) -> float:
    """The profiler's run may have had slower clocks than the timed one, whose wall time bounds its busy time."""
    return min(row[name][key] for name in names for key in ("busy_ms", "wall_ms"))


def fastest_peer(row: Row) -> float:
    return min(row[name]["wall_ms"] for name in PEERS)


def _speedup(ours: str, theirs: Callable[[Row], float]) -> Callable[[Row], float]:
    return lambda row: theirs(row) / row[ours]["wall_ms"]


def _held(ours: str, *theirs: str) -> Callable[[Row], float]:
    return lambda row: row[ours]["held_mib"] / min(row[name]["held_mib"] for name in theirs)


_BLOCKWISE = ("blockwise", "blockwise-merged", "blockwise-megatron")
RATIOS = {
    **{f"{name} over TE busy": _speedup(name, lambda row: busy(row, "te-blockwise")) for name in _BLOCKWISE},
    "blockwise over TE wall": _speedup("blockwise", lambda row: row["te-blockwise"]["wall_ms"]),
    **{f"{name} over fastest peer": _speedup(name, fastest_peer) for name in (*_BLOCKWISE[:2], "delayed-merged")},
    "tensorwise over TE's busy": _speedup("tensorwise", lambda row: busy(row, "te-tensorwise")),
    "delayed over TE's busy": _speedup("delayed", lambda row: busy(row, "te-delayed")),
    "layer over TE busy": _speedup("layer-blockwise", lambda row: busy(row, *TE_LAYERS)),
    **{f"{name} held of TE": _held(name, "te-blockwise") for name in ("blockwise", "blockwise-fp8-h")},
    **{f"{name} held of TE": _held(name, *TE_LAYERS) for name in ("layer-blockwise", "layer-fp8-h")},
}


def ratios(results: Results) -> dict[str, dict[str, float]]:
    """By workload and as a geometric mean: those for which the candidates were run."""
    table: dict[str, dict[str, float]] = {}
    for workload, row in results.items():
        for name, ratio in RATIOS.items():
            with contextlib.suppress(KeyError):
                table.setdefault(workload, {})[name] = ratio(row)
    if rows := list(table.values()):
        table["geometric mean"] = {key: statistics.geometric_mean(row[key] for row in rows) for key in rows[0]}
    return {name: {key: round(value, 3) for key, value in row.items()} for name, row in table.items()}
