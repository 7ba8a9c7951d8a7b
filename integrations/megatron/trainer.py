"""Train a job's GPT with megatron-core: its DDP, its distributed optimizer and its schedules."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import activations, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor

from ...training.checkpoints import Checkpoint, CheckpointFolder
from ...training.corpus import Corpus
from ...training.job import VOCABULARY, Job, JobError
from ...training.report import Step
from . import enable
from .attention import CausalAttention
from .health import health_of_all_ranks, measure_layers
from .settings import SWITCHES
from .state import load_state, save_state

ACTIVATION_FIELDS: dict[str, dict[str, Any]] = {
    "swiglu": {"activation_func": F.silu, "gated_linear_unit": True},
    "geglu": {"activation_func": F.gelu, "gated_linear_unit": True},
    "gpt_oss": {
        "activation_func": quick_gelu,
        "gated_linear_unit": True,
        "glu_linear_offset": 1.0,
        "activation_func_clamp_value": 7.0,
    },
    "gelu": {"activation_func": F.gelu},
    "squared_relu": {"activation_func": activations.squared_relu},
}


def parallel_sizes(job: Job) -> dict[str, Any]:
    """By the names that Megatron's config and its process groups both use."""
    sizes = {key: value for key, value in job if key.endswith("_parallel_size")}
    if job.virtual_pipeline_model_parallel_size == 1:
        sizes["virtual_pipeline_model_parallel_size"] = None
    return sizes


@contextlib.contextmanager
def parallel_groups(job: Job) -> Iterator[None]:
    parallel_state.initialize_model_parallel(**parallel_sizes(job))
    yield
    parallel_state.destroy_model_parallel()


def make_config(job: Job) -> TransformerConfig:
    with_te = job.transformer_impl == "transformer_engine"
    interleaved = job.virtual_pipeline_model_parallel_size > 1
    config = TransformerConfig(
        num_layers=job.num_layers,
        hidden_size=job.hidden_size,
        num_attention_heads=job.num_attention_heads,
        normalization="RMSNorm",
        add_bias_linear=job.bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        num_moe_experts=job.num_experts,
        moe_ffn_hidden_size=job.moe_ffn_hidden_size,
        moe_router_topk=job.moe_router_topk,
        moe_router_pre_softmax=job.moe_router_topk == 1,  # A softmax over one choice would have no gradient.
        moe_router_dtype="fp32",
        moe_aux_loss_coeff=job.moe_aux_loss_coeff,
        moe_token_dispatcher_type=job.moe_token_dispatcher_type,
        moe_grouped_gemm=with_te,
        moe_permute_fusion=with_te,
        gradient_accumulation_fusion=False,  # The output layer would need apex.
        transformer_impl=job.transformer_impl,
        sequence_parallel=job.tensor_model_parallel_size > 1,
        # Two interleaved stages send each other two tensors at once, which one batch of transfers could swap.
        overlap_p2p_comm=interleaved,
        batch_p2p_comm=not interleaved,
        cpu_offloading=job.cpu_offloading,
        cpu_offloading_num_layers=job.cpu_offloading_num_layers,
        fine_grained_activation_offloading=job.fine_grained_activation_offloading,
        offload_modules=list(job.offload_modules) if job.fine_grained_activation_offloading else [],
        min_offloaded_tensor_size=job.min_offloaded_tensor_size,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        finalize_model_grads_func=finalize_model_grads,
        **parallel_sizes(job),
        **ACTIVATION_FIELDS[job.activation],
    )
    config.moe_fp8 = None if job.moe_fp8 == "off" else job.moe_fp8
    for switch in SWITCHES.keys() - {"moe_fp8"}:
        setattr(config, switch, getattr(job, switch))
    return config


def mend_stock_bias(model: torch.nn.Module) -> torch.nn.Module:
    """Megatron's `SequentialMLP` adds fc2's bias in place to a view, which autograd refuses. Give it a copy."""
    for experts in model.modules():
        if isinstance(experts, SequentialMLP) and experts.config.add_bias_linear:
            for expert in experts.local_experts:
                expert.linear_fc2.register_forward_hook(lambda module, args, out: (out[0].clone(), out[1]))
    return model


def build_gpt(config: TransformerConfig, seq_length: int, chunk: int | None = None) -> GPTModel:
    """This rank's pipeline stage or, in an interleaved pipeline, one chunk of it."""
    enable()
    experts = {"num_experts": config.num_moe_experts, "moe_grouped_gemm": config.moe_grouped_gemm}
    if config.transformer_impl == "local":
        spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization=config.normalization, **experts)
        spec.submodules.self_attention.submodules.core_attention = CausalAttention
    elif HAVE_TE:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**experts)
    else:
        raise JobError("transformer_impl is transformer_engine, but Transformer Engine is not installed.")
    first = parallel_state.is_pipeline_first_stage(ignore_virtual=chunk is None, vp_stage=chunk)
    last = parallel_state.is_pipeline_last_stage(ignore_virtual=chunk is None, vp_stage=chunk)
    place = {"pre_process": first, "post_process": last, "vp_stage": chunk}
    model = GPTModel(config, spec, VOCABULARY, seq_length, position_embedding_type="rope", **place)
    return mend_stock_bias(model.cuda())


def _forward_step(batches: Iterator[Tensor], model: torch.nn.Module) -> tuple[Tensor, Callable[..., Any]]:
    def mean_loss(losses: Tensor) -> tuple[Tensor, Tensor]:
        loss = losses.float().mean()
        return loss, loss.detach().clone()  # The schedule scales the first in place.

    tokens = next(batches)
    return model(tokens[:, :-1], None, None, labels=tokens[:, 1:]), mean_loss


class Model:
    """This rank's part of a job's GPT, under DDP. Megatron's process groups must exist."""

    def __init__(self, job: Job, config: TransformerConfig | None = None, shard_gradients: bool = False) -> None:
        self.job, config = job, config or make_config(job)
        # With one seed, all stages would start with the same layers. Megatron adds less than this for other ranks.
        seed = job.seed + 1_000_000 * parallel_state.get_pipeline_model_parallel_rank()
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=shard_gradients,
            overlap_grad_reduce=job.overlap_grad_reduce,
            overlap_param_gather=job.overlap_param_gather and shard_gradients,
            delay_wgrad_compute=config.delay_wgrad_compute,
        )
        interleaved = config.virtual_pipeline_model_parallel_size
        self.chunks = [
            DistributedDataParallel(config, ddp, Float16Module(config, build_gpt(config, job.seq_length, chunk)))
            for chunk in (range(interleaved) if interleaved else [None])
        ]
        if job.overlap_grad_reduce:
            config.no_sync_func = [chunk.no_sync for chunk in self.chunks] if interleaved else self.chunks[0].no_sync

    def run(self, batches: Tensor, forward_only: bool = False) -> Tensor:
        """The mean loss over all ranks. `batches` is this rank's [micro-batches, sequences, seq_length + 1]."""
        if not forward_only:
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
        with torch.set_grad_enabled(not forward_only):
            losses = get_forward_backward_func()(
                forward_step_func=_forward_step,
                data_iterator=[iter(batches) for _ in self.chunks],
                model=self.chunks,
                num_microbatches=len(batches),
                seq_length=self.job.seq_length,
                micro_batch_size=batches.shape[1],
                forward_only=forward_only,
            )
        # Only the last stage has losses, and its tensor-parallel ranks have the same ones.
        loss = torch.stack(losses).mean() if losses else torch.zeros((), device=batches.device)
        loss /= parallel_state.get_data_parallel_world_size() * self.job.tensor_model_parallel_size
        torch.distributed.all_reduce(loss)
        return loss


class Trainer(Model):
    def __init__(self, job: Job, corpus: Corpus, config: TransformerConfig | None = None) -> None:
        super().__init__(job, config, shard_gradients=True)
        self.corpus = corpus
        settings = OptimizerConfig(
            lr=job.lr,
            min_lr=job.lr / 10,
            weight_decay=job.weight_decay,
            adam_beta2=0.95,
            clip_grad=job.clip_grad,
            bf16=True,
            params_dtype=torch.bfloat16,
            use_distributed_optimizer=True,
            overlap_param_gather=job.overlap_param_gather,
        )
        self.optimizer = get_megatron_optimizer(settings, self.chunks)
        # Megatron wants the warm-up to end before the decay does.
        warmup, decay = job.warmup_steps, max(job.steps, job.warmup_steps + 1)
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, init_lr=0.0, max_lr=job.lr, min_lr=settings.min_lr,
            lr_warmup_steps=warmup, lr_decay_steps=decay, lr_decay_style="cosine",
            start_wd=job.weight_decay, end_wd=job.weight_decay, wd_incr_steps=decay, wd_incr_style="constant",
        )  # fmt: skip

    def step(self, number: int) -> Step:
        """A step's sequences follow from the seed and its number, however the ranks share them."""
        job = self.job
        shape = (job.micro_batches, job.micro_batch_size, job.seq_length + 1)
        return self.learn(
            number, self.corpus.sample(shape, (job.seed, number), parallel_state.get_data_parallel_rank())
        )

    def learn(self, number: int, batches: Tensor) -> Step:
        self.optimizer.zero_grad()
        measured = self.job.health_interval and number % self.job.health_interval == 0
        with measure_layers(self.chunks) if measured else contextlib.nullcontext() as health:
            loss = self.run(batches.cuda())
        self.scheduler.step(1)
        _, grad_norm, _ = self.optimizer.step()
        tokens = parallel_state.get_data_parallel_world_size() * batches[..., 1:].numel()
        return Step(number, loss.item(), float(grad_norm), tokens, health_of_all_ranks(health) if health else None)

    def save(self, folder: Path) -> None:
        save_state(folder, self.chunks, self.optimizer)

    def resume(self, checkpoint: Checkpoint) -> None:
        """The step's number is all there is to the schedule and to the position in the data."""
        load_state(checkpoint, self.chunks, self.optimizer)
        self.scheduler.step(checkpoint.step - self.scheduler.num_steps)


def run(job: Job, corpus: Corpus, checkpoints: CheckpointFolder | None = None) -> Iterator[Step]:
    """The steps that are left to do. Megatron's process groups must exist."""
    newest = checkpoints.newest() if checkpoints else None
    numbers = range(newest.step + 1 if newest else 1, job.steps + 1)
    if not numbers:
        return
    trainer = Trainer(job, corpus)
    if newest:
        trainer.resume(newest)
    for number in numbers:
        step = trainer.step(number)
        if not math.isfinite(step.loss + step.grad_norm):
            raise JobError(f"Step {number} has loss {step.loss} and gradient norm {step.grad_norm}. Is lr too high?")
        yield step
        if checkpoints and checkpoints.is_due(number):
            with checkpoints.writing(number) as folder:
                trainer.save(folder)
