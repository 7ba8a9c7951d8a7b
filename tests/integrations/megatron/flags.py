"""A trainer with any of Megatron's flags, beyond those that a job has."""

from unittest import mock

import pytest
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer.transformer_config import MLATransformerConfig

from moe_fp8.integrations.megatron import trainer as product
from moe_fp8.integrations.megatron.attention import CausalAttention

from .models import CORPUS, small_job

MLA = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_head_dim": 16, "qk_pos_emb_head_dim": 16, "v_head_dim": 16}


def with_fields(cls, fields):
    return lambda **given: cls(**given | fields)


def build_gpt(config, seq_length, chunk):
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, normalization=config.normalization)
    for layer in block.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = CausalAttention
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, block, False) if config.mtp_num_layers else None
    model = GPTModel(config, block, 256, seq_length, position_embedding_type="rope", mtp_block_spec=mtp)
    return product.mend_stock_bias(model.cuda())


def flagged(recipe, config=None, late=None, ddp=None, optimizer=None, **job):
    """`late` has the config's fields that Megatron refuses when Transformer Engine is missing."""
    job, config = small_job(recipe, **job), config or {}
    cls = MLATransformerConfig if config.get("multi_latent_attention") else product.TransformerConfig
    with mock.patch.multiple(
        product,
        TransformerConfig=with_fields(cls, config),
        DistributedDataParallelConfig=with_fields(product.DistributedDataParallelConfig, ddp or {}),
        OptimizerConfig=with_fields(product.OptimizerConfig, optimizer or {}),
        build_gpt=build_gpt,
    ):
        built = product.make_config(job)
        vars(built).update(late or {})
        return product.Trainer(job, CORPUS, built)


def forward_step(batches, model, return_schedule_plan=False):
    """As `pretrain_gpt.py` calls a model."""
    tokens = next(batches)
    positions = tokens.new_ones(tokens[:, 1:].shape).cumsum(1) - 1
    call = model.build_schedule_plan if return_schedule_plan else model
    output = call(tokens[:, :-1], positions, None, labels=tokens[:, 1:], loss_mask=positions >= 0)
    return output, lambda losses: (losses.float().mean(), losses.detach().float().mean())


def steps(run, *numbers):
    with mock.patch.object(product, "_forward_step", forward_step):
        return [run.step(number) for number in numbers]


def assert_trains_like(run, baseline, loss, grad_norm):
    for mine, theirs in zip(steps(run, 1, 2, 3), steps(baseline, 1, 2, 3), strict=True):
        assert mine.loss == pytest.approx(theirs.loss, rel=loss, abs=0)
        assert mine.grad_norm == pytest.approx(theirs.grad_norm, rel=grad_norm, abs=0)
