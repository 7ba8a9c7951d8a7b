"""The flags of real jobs, on one rank."""

import pytest
import torch
from megatron.core import optimizer
from megatron.core.distributed import DistributedDataParallelConfig, TorchFullyShardedDataParallel
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.moe import moe_layer as moe_layer_module
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from megatron.core.transformer.moe.upcycling_utils import upcycle_state_dict

from moe_fp8.integrations.megatron.experts import MegatronExperts
from moe_fp8.integrations.megatron.trainer import build_gpt

from ...reference import TOLERANCE, assert_close
from .flags import MLA, assert_trains_like, flagged, steps
from .models import by_grouped_name, experts_of, gradients, layer_config, moe_layer

SHARED = {"moe_shared_expert_intermediate_size": 64}
FLAGS = {
    "shared experts": {"config": SHARED},
    "shared expert overlap": {"config": SHARED | {"moe_shared_expert_overlap": True}},
    "MTP": {"config": {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 0.1}},
    "MLA": {"config": MLA | {"multi_latent_attention": True, "rope_type": "rope"}},
    "BF16 main_grad": {"ddp": {"grad_reduce_in_fp32": False}},
    "optimizer offload": {
        "optimizer": {
            "use_precision_aware_optimizer": True,
            "optimizer_cpu_offload": True,
            "optimizer_offload_fraction": 1.0,
        }
    },
}


def stand_in_for_what_is_missing(name, monkeypatch):
    """Megatron's own code for these flags takes a GPU or Transformer Engine for granted."""
    if name == "optimizer offload" and not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    if name == "optimizer offload" and not HAVE_TE:
        monkeypatch.setattr(optimizer.optimizer_config, "is_te_min_version", lambda version: True, raising=False)
    if name == "MLA" and not HAVE_TE:
        for missing_class in ("QuantizedTensor", "TELinear"):
            monkeypatch.setattr(multi_latent_attention, missing_class, (), raising=False)


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_trains_as_it_does_with_stock_experts(name, monkeypatch):
    stand_in_for_what_is_missing(name, monkeypatch)
    # Every token goes to every expert, so that rounding cannot change the routing.
    ours, stock = (flagged(recipe, moe_router_topk=4, lr=1e-4, **FLAGS[name]) for recipe in ("blockwise", "off"))
    assert [type(experts).__base__ for experts in experts_of(ours.chunks[0])] == [MegatronExperts] * (
        2 + (name == "MTP")
    )
    assert_trains_like(ours, stock, loss=1e-3, grad_norm=1e-2)
    found = [{key: value for key, value in gradients(run).items() if ".experts." in key} for run in (ours, stock)]
    assert_close(*found, TOLERANCE["blockwise"])


@pytest.mark.parametrize("module", ["moe", "moe_act"])
def test_selective_recompute_is_bit_equal(module):
    recompute = {"recompute_granularity": "selective", "recompute_modules": [module]}
    runs = flagged("blockwise", late=recompute), flagged("blockwise")
    assert steps(runs[0], 1, 2) == steps(runs[1], 1, 2)
    assert_close(*map(gradients, runs), 0)


class DeviceCounts(torch.Tensor):
    """Without a GPU, counts can only claim not to be on the host."""

    is_cpu = False


class FlexStandIn(MoEAlltoAllTokenDispatcher):
    """Hands over what HybridEP does: counts on the device that include padding, in a buffer with an unwritten tail."""

    def dispatch_preprocess(self, *args, **masks):
        return super().dispatch_preprocess(*args)

    def dispatch_postprocess(self, *args):
        x, counts, probs = super().dispatch_postprocess(*args)
        counts = counts.to(x.device)
        padded = (counts // 16 + 1) * 16
        self.rows = torch.arange(len(x), device=x.device)
        self.rows += ((padded - counts).cumsum(0) - (padded - counts)).repeat_interleave(counts)

        def spread(values):
            buffer = values.new_zeros(int(padded.sum()) + 50, *values.shape[1:])
            buffer[-50:] = torch.nan
            return buffer.index_copy(0, self.rows, values)

        return spread(x), padded.int().as_subclass(DeviceCounts) if x.is_cpu else padded.int(), spread(probs)

    def combine_preprocess(self, y):
        return super().combine_preprocess(y[self.rows])


def test_the_flex_dispatcher_is_kept_and_its_padding_changes_nothing(monkeypatch):
    monkeypatch.setattr(moe_layer_module, "MoEFlexTokenDispatcher", FlexStandIn)
    flex, plain = (moe_layer("blockwise", moe_token_dispatcher_type=kind) for kind in ("flex", "alltoall"))
    assert type(flex.token_dispatcher) is FlexStandIn
    inputs, results = torch.randn(2, 40, 2, 64).cuda().bfloat16(), []
    for layer in (flex, plain):
        x = inputs[0].clone().requires_grad_()
        y, _ = layer(x)
        y.backward(inputs[1])
        results.append({"y": y, "x": x.grad} | {name: weight.grad for name, weight in layer.named_parameters()})
    assert_close(*results, 1e-3)


@pytest.mark.parametrize("wrapper", [FullyShardedDataParallel, TorchFullyShardedDataParallel])
def test_fsdp_is_refused(wrapper):
    layer = moe_layer("blockwise")
    with pytest.raises(ValueError, match=r"cannot be combined with .*FullyShardedDataParallel"):
        wrapper(config=layer.config, ddp_config=DistributedDataParallelConfig(), module=layer)


def test_meta_device_initialization_is_refused():
    with pytest.raises(ValueError, match="init_model_with_meta_device"):
        moe_layer("blockwise", init_model_with_meta_device=True)


def test_upcycling_gives_the_weights_that_it_gives_stock():
    fields = {"num_layers": 1, "ffn_hidden_size": 192, "add_bias_linear": True, "transformer_impl": "local"}
    dense = GPTModel(layer_config(None, **fields, num_moe_experts=None), get_gpt_layer_local_spec(), 256, 32).cuda()
    for parameter in dense.parameters():
        parameter.data.normal_()
    weights = []
    for recipe in ("blockwise", None):
        model = build_gpt(layer_config(recipe, **fields), 32)
        model.load_state_dict(upcycle_state_dict([model], [dense])["model"])
        weights.append(by_grouped_name(experts_of(model)[0]))
    assert all(weight.std() > 0.5 for weight in weights[0].values())
    assert_close(*weights, 0)


def test_fp8_parameters_are_said_not_to_cover_the_experts(capsys):
    build_gpt(layer_config("blockwise", fp8_param=True, num_layers=1, transformer_impl="local"), 32)
    assert "they stay in torch.bfloat16, with no weight cache" in capsys.readouterr().err
