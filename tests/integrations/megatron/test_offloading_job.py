"""The offloading keys of a job."""

import pytest

from moe_fp8.integrations.megatron.trainer import make_config
from moe_fp8.training.job import JobError, built_in_config, load_job

CONFIG = built_in_config().with_name("offload.yaml")
LAYERS = ["fine_grained_activation_offloading=false", "cpu_offloading=true", "cpu_offloading_num_layers=2"]


def test_each_switch_reaches_megatron():
    config = make_config(load_job(CONFIG, ["offload_modules=MoE_act"]))
    assert (config.fine_grained_activation_offloading, config.offload_modules) == (True, ["moe_act"])
    config = make_config(load_job(CONFIG, LAYERS))
    assert (config.cpu_offloading, config.cpu_offloading_num_layers, config.offload_modules) == (True, 2, [])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (LAYERS[1:], "cpu_offloading with fine_grained"),
        (LAYERS[:2], "needs a cpu_offloading_num_layers"),
        (LAYERS[::2], "needs cpu_offloading"),
        ([*LAYERS, "pipeline_model_parallel_size=2"], "cpu_offloading with a pipeline"),
        (["offload_modules=[]"], "needs offload_modules"),
        (["offload_modules=fc1"], "expert_fc1"),
        ([LAYERS[0], "offload_modules=moe_act"], "needs fine_grained"),
        (["moe_fp8=off"], "needs moe_fp8"),
    ],
)
def test_keys_that_would_move_nothing_are_refused(overrides, message):
    with pytest.raises(JobError, match=message):
        load_job(CONFIG, overrides)
