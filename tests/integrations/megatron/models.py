"""Small Megatron layers and trainers."""

import pytest
import torch
import torch.nn.functional as F
from megatron.core import dist_checkpointing, tensor_parallel
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch.distributed import checkpoint

from moe_fp8 import quantize
from moe_fp8.integrations.megatron import distributed_state_dict
from moe_fp8.integrations.megatron.trainer import Trainer, make_config, mend_stock_bias
from moe_fp8.training.corpus import Corpus
from moe_fp8.training.job import Job

needs_te = pytest.mark.skipif(not HAVE_TE, reason="needs Transformer Engine")
SPECS = ["local", pytest.param("transformer_engine", marks=[needs_te, pytest.mark.gpu])]
CORPUS = Corpus([], 33)


def layer_config(recipe, **fields):
    """Fields are set afterwards: Megatron refuses several of them when Transformer Engine is missing."""
    config = TransformerConfig(
        num_layers=4,
        hidden_size=64,
        num_attention_heads=4,
        num_moe_experts=4,
        moe_ffn_hidden_size=96,
        moe_token_dispatcher_type="alltoall",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        init_method_std=0.2,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    if missing := [field for field in fields if not hasattr(config, field)]:
        pytest.skip(f"this megatron-core has no {missing}")
    vars(config).update(fields, moe_fp8=recipe)
    return config


def moe_layer(recipe, impl="local", **fields):
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    with_te = impl == "transformer_engine"
    spec, config = (
        get_moe_module_spec(with_te, fields.get("num_moe_experts", 4), with_te),
        layer_config(recipe, moe_grouped_gemm=with_te, **fields),
    )
    layer = build_module(spec, config=config) if isinstance(spec, ModuleSpec) else spec(config=config)
    layer.set_layer_number(1)
    return mend_stock_bias(layer.cuda())


def small_job(recipe, **fields):
    sizes = {"hidden_size": 64, "moe_ffn_hidden_size": 64, "seq_length": 32, "micro_batch_size": 2, "micro_batches": 3}
    return Job(moe_fp8=recipe, **{"warmup_steps": 0} | sizes | fields)


def trainer(recipe, config_fields=None, **fields):
    job = small_job(recipe, **fields)
    config = make_config(job)
    vars(config).update(config_fields or {})
    return Trainer(job, CORPUS, config)


def experts_of(model):
    return [layer.experts for layer in model.modules() if isinstance(layer, MoELayer)]


def gradients(run):
    return {name: parameter.main_grad.clone() for name, parameter in by_grouped_name(run.chunks[0]).items()}


def by_grouped_name(module):
    """Parameters, with SequentialMLP's under the names that TEGroupedMLP gives them."""
    named = {}
    for name, parameter in module.named_parameters():
        outer, sequential, inner = name.partition("local_experts.")
        expert, _, inner = inner.partition(".")
        named[f"{outer}{inner}{expert}" if sequential else name] = parameter
    return named


def histories(run):
    return torch.stack([experts.history.window for experts in experts_of(run.chunks[0])])


def quantized_experts(format="blockwise_2d", **fields):
    experts = moe_layer("blockwise", **{"hidden_size": 128, "moe_ffn_hidden_size": 256} | fields).experts
    for linear in experts.children():
        for name, weight in list(linear.named_parameters()):
            linear.register_parameter(name, torch.nn.Parameter(quantize(weight.detach(), format)))
    return experts


def load_with_megatron(experts, folder):
    experts.load_state_dict(dist_checkpointing.load(experts.sharded_state_dict(), str(folder)))


def load_with_torch(experts, folder):
    checkpoint.load(distributed_state_dict(experts), checkpoint_id=folder)


LOADERS = [load_with_megatron, load_with_torch]
