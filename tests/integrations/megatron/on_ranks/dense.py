"""Dense layers under tensor parallelism."""

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.spec_utils import build_module

from ....reference import TOLERANCE, assert_close
from ..dense_layers import MODELS, assert_gradients_match_stock, converted
from ..models import layer_config
from .world import ETP, TP, arrange, on


@on(2)
@pytest.mark.parametrize("name", MODELS)
def test_sequence_parallel_layers_train_like_stock(name):
    arrange(**{TP: 2, ETP: 1})
    run = assert_gradients_match_stock(**MODELS[name], **{TP: 2})
    assert converted(run)
    assert run.chunks[0].config.sequence_parallel


@on(2)
def test_without_sequence_parallelism_the_inputs_gradient_is_summed_over_the_ranks():
    arrange(**{TP: 2, ETP: 1})
    results = []
    for switch in (True, False):
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        config = layer_config("blockwise", moe_fp8_dense=switch, **{TP: 2})
        mlp = build_module(get_gpt_layer_local_spec(), config=config, layer_number=1).mlp
        x, grad = torch.randn(2, 16, 2, 64).bfloat16()
        y = mlp(x.requires_grad_())[0]
        y.backward(grad)
        results.append({"y": y, "x": x.grad} | {name: value.grad for name, value in mlp.named_parameters()})
    assert_close(*results, TOLERANCE["blockwise"])
    assert not torch.equal(results[0]["y"], results[1]["y"])
