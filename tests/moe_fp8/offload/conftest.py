import pytest
import torch

from moe_fp8.offload import pool
from moe_fp8.offload.link import LINKS

from .links import SimulatedLink


@pytest.fixture
def link(request, monkeypatch):
    monkeypatch.setattr(pool, "SLAB_BYTES", 1 << 15)
    simulated = SimulatedLink(lazy=getattr(request, "param", "late") == "late")
    monkeypatch.setitem(LINKS, torch.device("cpu"), simulated)
    return simulated
