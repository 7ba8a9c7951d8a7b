"""`moe_fp8_attention`."""

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.spec_utils import build_module
from torch.distributed import checkpoint

from moe_fp8.integrations.megatron import distributed_state_dict
from moe_fp8.integrations.megatron.fp8_attention import FP8Attention
from moe_fp8.integrations.megatron.trainer import make_config
from moe_fp8.training.checkpoints import Checkpoint
from moe_fp8.training.job import JobError, built_in_config, load_job

from ...moe_fp8.fused_attention.cases import BOUNDS, HAS_CUDNN
from ...reference import assert_close, relative_error
from .models import SPECS, layer_config, load_with_megatron, load_with_torch, trainer

pytestmark = pytest.mark.skipif(torch.cuda.is_available() and not HAS_CUDNN, reason="needs moe-fp8[attention]")

# Every test has 2 sequences of 32 tokens, and one head of 128, so that cuDNN compiles few graphs.
HEADS = {"num_attention_heads": 1, "num_query_groups": 1, "kv_channels": 128}
JOB = {"hidden_size": 128, "num_attention_heads": 1, "micro_batches": 1}
FUTURE = torch.ones(1, 1, 32, 32, dtype=torch.bool).triu(1)


def block(switch, impl="local", recipe="blockwise", core=None, seed=0, **fields):
    torch.manual_seed(seed)
    fields = HEADS | {"attention_dropout": 0.0, "moe_fp8_attention": switch} | fields
    with_te = impl == "transformer_engine"
    spec = getattr(gpt_layer_specs, f"get_gpt_layer_{'with_transformer_engine' if with_te else 'local'}_spec")()
    if core:
        spec.submodules.self_attention.submodules.core_attention = core
    built = build_module(spec, config=layer_config(recipe, **fields), layer_number=1).self_attention.cuda()
    for parameter in built.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return built


def attend(block, mask=FUTURE, **options):
    torch.manual_seed(1)
    x, grad = torch.randn(2, 32, 2, 64).cuda().bfloat16()
    y = block(x.requires_grad_(), mask.cuda(), **options)[0]
    y.backward(grad)
    return {"y": y, "x": x.grad}


def windows(run):
    return torch.stack([own.history.window for own in run.chunks[0].modules() if isinstance(own, FP8Attention)])


@pytest.mark.parametrize("impl", SPECS)
def test_a_block_matches_stock_within_fp8_error(impl):
    ours, stock = (attend(block(switch, impl, softmax_scale=0.15)) for switch in (True, False))
    assert_close(ours, stock, BOUNDS["q"])
    assert relative_error(ours["y"], stock["y"]) > 0.01


@pytest.mark.parametrize("causal", [True, False])
def test_a_padding_mask_hides_its_keys(causal):
    padding = (torch.arange(32) >= torch.tensor([[32], [9]])).view(2, 1, 1, 32)
    ours, stock = block(True), block(False)
    ours.attn_mask_type = AttnMaskType.padding_causal if causal else AttnMaskType.padding
    expected = attend(stock, padding | (FUTURE & causal))
    for mask in (padding, padding | (FUTURE & causal)):
        assert_close(attend(ours, mask), expected, BOUNDS["q"])


def test_other_masks_and_biases_are_refused():
    ours, mask = block(True), FUTURE.clone().cuda()
    attend(ours, mask)
    mask[..., 10:, :10] = True  # A second document.
    with pytest.raises(ValueError, match="reset-attention-mask"):
        attend(ours, mask)
    with pytest.raises(ValueError, match="cannot take attention_bias"):
        attend(ours, attention_bias=torch.zeros(1, 1, 32, 32))
    with pytest.raises(ValueError, match=r"packed_seq_params.*THD"):
        ours.core_attention(None, None, None, None, packed_seq_params=object())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_parallel_size": 2}, "context_parallel_size=2 .each rank"),
        ({"attention_dropout": 0.1}, "--attention-dropout 0"),
        ({"window_size": (8, 0)}, "sliding window"),
        ({"recipe": None}, "needs moe_fp8"),
        ({"switch": "yes"}, "True or False"),
        ({"core": torch.nn.Identity}, "has Identity"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_start_up(options, message):
    with pytest.raises(ValueError, match=message):
        block(**{"switch": True} | options)


def test_a_switch_that_is_set_too_late_is_an_error():
    late = block(False)
    late.config.moe_fp8_attention = True
    with pytest.raises(RuntimeError, match="before building"):
        attend(late)


def load_plainly(target, source, folder):
    target.load_state_dict(source.state_dict())


def load_from_files(target, source, folder):
    dist_checkpointing.save(source.sharded_state_dict(), str(folder))
    load_with_megatron(target, folder)


@pytest.mark.parametrize("impl", SPECS)
@pytest.mark.parametrize("load", [load_plainly, load_from_files])
def test_checkpoints_go_to_and_from_stock(impl, load, tmp_path_factory):
    first, stock, last = (block(switch, impl, seed=seed) for seed, switch in enumerate((True, False, True)))
    for history in (first.fp8_attention.history, last.fp8_attention.history):
        history.load(torch.full_like(history.window, 1e-3))
    load(stock, first, tmp_path_factory.mktemp("ours"))
    load(last, stock, tmp_path_factory.mktemp("stock"))
    assert_close(dict(last.named_parameters()), dict(first.named_parameters()), 0)
    assert_close(attend(last), attend(block(True, impl)), 0)  # The history of its old weights is gone.


def test_a_job_with_everything_in_fp8_and_a_layer_in_bf16_resumes_bit_for_bit(tmp_path):
    everything = load_job(built_in_config().with_name("all_fp8.yaml"))
    switches = {key: value for key, value in everything if key.startswith(("moe_fp8_", "fine_grained"))}
    in_bf16 = {"first_last_layers_bf16": True, "num_layers_at_start_in_bf16": 0, "num_layers_at_end_in_bf16": 1}
    first, second = (trainer(everything.moe_fp8, in_bf16, **JOB, **switches) for _ in range(2))
    first.step(1)
    first.save(tmp_path)
    second.resume(Checkpoint(tmp_path, 1, same_ranks=True))
    assert [bool(window.any()) for window in windows(second)] == [True, False]
    assert first.step(2) == second.step(2)
    assert torch.equal(windows(first), windows(second))


def test_a_history_that_is_loaded_in_place_takes_effect(tmp_path):
    source, target = block(True), block(True)
    source.fp8_attention.history.load(torch.full_like(source.fp8_attention.history.window, 3.3))
    checkpoint.save(distributed_state_dict(source), checkpoint_id=tmp_path)
    load_with_torch(target, tmp_path)
    assert_close(attend(target), attend(source), 0)


def test_recomputing_attention_changes_nothing():
    recomputed = block(True, recompute_granularity="selective", recompute_modules=["core_attn"])
    assert recomputed.checkpoint_core_attention
    assert_close(attend(recomputed), attend(block(True)), 0)


def test_the_jobs_key():
    assert make_config(load_job(built_in_config(), ["moe_fp8_attention=true"])).moe_fp8_attention is True
    with pytest.raises(JobError, match="moe_fp8_attention needs"):
        load_job(built_in_config(), ["moe_fp8_attention=true", "moe_fp8=off"])
