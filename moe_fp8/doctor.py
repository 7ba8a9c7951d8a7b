"""Say what runs on this machine, and check that it computes what it should."""

import copy
import platform
from importlib import metadata

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from .backends import RUN_ON, SUPPORT, Backend, architecture, support
from .experts import GroupedExperts
from .recipes import RECIPES

_PACKAGES = ("moe-fp8", "torch", "triton", "megatron-core", "transformer-engine")
_COUNTS, _HIDDEN, _FFN = [200, 0, 3, 130], 272, 144  # Tails in every dimension, and an empty expert.
# Sums in another order move a few values to the next code. Against FP32, E5M2 gradients cost about 10%.
TWIN_BOUND, FP32_BOUND = 0.03, 0.15


def _step(experts: GroupedExperts, inputs: list[Tensor]) -> list[Tensor]:
    x, probs, grad = (tensor.to(experts.fc1_weight, copy=True).requires_grad_() for tensor in inputs)
    y = experts(x, _COUNTS, probs)
    return [y.detach(), *torch.autograd.grad(y, [x, probs, *experts.parameters()], grad)]


def _error(results: list[Tensor], expected: list[Tensor]) -> float:
    errors = [
        (ours.cpu().float() - theirs).norm() / theirs.float().norm()
        for ours, theirs in zip(results, expected, strict=True)
    ]
    return torch.stack(errors).max().item()


def self_check(recipe: str, device: torch.device) -> tuple[float, float]:
    """The largest relative error of one forward and backward, against the twin on the CPU and against FP32."""
    torch.manual_seed(0)
    twin = GroupedExperts(len(_COUNTS), _HIDDEN, _FFN, bias=True, recipe=recipe, dtype=torch.bfloat16)
    exact = GroupedExperts(len(_COUNTS), _HIDDEN, _FFN, bias=True, recipe="bf16", dtype=torch.float32)
    exact.load_state_dict(twin.state_dict())
    rows = sum(_COUNTS)
    inputs = [torch.randn(shape).bfloat16() for shape in ((rows, _HIDDEN), (rows,), (rows, _HIDDEN))]
    results = _step(copy.deepcopy(twin).to(device), inputs)
    return _error(results, _step(twin, inputs)), _error(results, _step(exact, inputs))


def _versions() -> str:
    installed = {found.name.lower().replace("_", "-"): found.version for found in metadata.distributions()}
    found = {"Python": platform.python_version(), "CUDA": torch.version.cuda} | {
        name: installed.get(name) for name in _PACKAGES
    }
    return ", ".join(f"{name} {version or 'not found'}" for name, version in found.items())


def support_rows() -> list[tuple[str, str, str]]:
    """Devices, recipes and what serves them. Those with the same entries share a row."""
    devices: dict[tuple[str, ...], list[str]] = {}
    for name in SUPPORT["bf16"]:
        entries, mark = (row[name] for row in SUPPORT.values()), "" if name in RUN_ON else " (compiled only)"
        cells = tuple(entry.name + mark if isinstance(entry, Backend) else f"None: {entry}" for entry in entries)
        devices.setdefault(cells, []).append(name)
    return [
        (", ".join(names), ", ".join(recipe for recipe, own in zip(SUPPORT, cells, strict=True) if own == cell), cell)
        for cells, names in devices.items()
        for cell in dict.fromkeys(cells)
    ]


def _devices() -> list[torch.device]:
    """One GPU of each architecture, or else the CPU."""
    gpus = [torch.device("cuda", index) for index in reversed(range(torch.cuda.device_count()))]
    return list({architecture(gpu): gpu for gpu in gpus}.values()) or [torch.device("cpu")]


def examine(console: Console) -> bool:
    """Print the report. Returns whether every recipe that can run here passed its check."""
    console.print(_versions())
    table = Table("Device", "Recipes", "Back end", show_lines=True)
    for row in support_rows():
        table.add_row(*row)
    console.print(table)
    healthy = True
    for device in _devices():
        found = architecture(device)
        console.print(
            f"This machine: {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'no GPU'} ({found})"
        )
        for recipe in RECIPES:
            if isinstance(backend := support(recipe, found), str):
                console.print(f"  {recipe:10}  cannot run: {backend}")
                continue
            try:
                against_twin, against_fp32 = self_check(recipe, device)
                passed = against_twin <= TWIN_BOUND and against_fp32 <= FP32_BOUND
                detail = f"{against_fp32:.1%} from FP32" + (
                    "" if found == "cpu" else f", {against_twin:.1%} from its twin"
                )
            except Exception as error:  # A kernel that does not compile here is a finding, and others may work.
                passed, detail = False, f"{type(error).__name__}: {error}"
            console.print(f"  {recipe:10}  {'ok' if passed else 'FAILED'} on {backend.name}: {detail}")
            healthy &= passed
    return healthy
