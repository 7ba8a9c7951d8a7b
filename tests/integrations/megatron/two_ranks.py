"""On two CPU ranks, compare sharded experts with stock ones. `test_sharding` runs this under torchrun."""

import sys
from pathlib import Path

import torch

from moe_fp8.integrations.megatron.cpu import emulate_cuda
from moe_fp8.training.world import process_group

emulate_cuda()

from megatron.core import dist_checkpointing, parallel_state  # noqa: E402

from moe_fp8.integrations.megatron import enable  # noqa: E402

from ...reference import assert_close  # noqa: E402
from .models import by_grouped_name, moe_layer  # noqa: E402

LAYOUTS = {"ep": {"expert_model_parallel_size": 2}, "etp": {"expert_tensor_parallel_size": 2}}


def build(layout, **fields):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**LAYOUTS[layout])
    fields |= {"params_dtype": torch.float32, "bf16": False, **LAYOUTS[layout]}
    return [moe_layer(recipe, **fields).experts for recipe in ("bf16", None)]


def load(experts, folder):
    for parameter in experts.parameters():
        parameter.data.zero_()
    experts.load_state_dict(dist_checkpointing.load(experts.sharded_state_dict(), str(folder)))


def main(scratch):
    enable()
    for layout in LAYOUTS:
        for on_cpu in (False, True):
            ours, stock = build(layout, use_cpu_initialization=on_cpu)
            assert_close(by_grouped_name(ours), by_grouped_name(stock), 0)
        assert not any(parameter.allreduce for parameter in ours.parameters())
        counts = torch.full([ours.num_local_experts], 5)
        inputs = torch.randn(int(counts.sum()), 64), counts, torch.rand(int(counts.sum()))
        assert_close({"y": ours(*inputs)[0]}, {"y": stock(*inputs)[0]}, 1e-5)
        for name, experts in (("ours", ours), ("stock", stock)):
            (scratch / layout / name).mkdir(parents=True, exist_ok=True)
            dist_checkpointing.save(experts.sharded_state_dict(), str(scratch / layout / name))

    # What either saved in one layout, the other loads in the other layout.
    for saved_in, loaded_in in (("ep", "etp"), ("etp", "ep")):
        ours, stock = build(loaded_in)
        load(stock, scratch / saved_in / "stock")
        expected = {name: parameter.detach().clone() for name, parameter in by_grouped_name(stock).items()}
        assert all(value.any() for value in expected.values())
        for experts, source in ((ours, "stock"), (stock, "ours"), (ours, "ours")):
            load(experts, scratch / saved_in / source)
            assert_close(by_grouped_name(experts), expected, 0)
    print("all equal")


if __name__ == "__main__":
    with process_group():
        main(Path(sys.argv[1]))
