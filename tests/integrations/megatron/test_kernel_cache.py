import os
import socket
from unittest import mock

import pytest
from triton import knobs

from moe_fp8.integrations.megatron.kernel_cache import separate_nodes


def cache_of(host, **variables):
    with mock.patch.dict(os.environ, variables, clear=True), mock.patch.object(socket, "gethostname", lambda: host):
        separate_nodes()
        return knobs.cache.dir


@pytest.mark.parametrize("nodes", ["GROUP_WORLD_SIZE", "SLURM_NNODES"])
def test_each_node_of_a_job_has_a_cache_of_its_own(nodes):
    alone = cache_of("a", **{nodes: "1"})
    assert alone == cache_of("b")
    assert [cache_of(host, **{nodes: "2"}) for host in "ab"] == [f"{alone}/node-a", f"{alone}/node-b"]
    assert cache_of("a", TRITON_CACHE_DIR="/local", **{nodes: "2"}) == "/local"
