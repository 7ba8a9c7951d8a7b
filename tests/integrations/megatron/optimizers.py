"""A MoE layer under Megatron's DDP and optimizer, which saves and loads as Megatron's own training loop does."""

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from .models import by_grouped_name, moe_layer


class OptimizedLayer:
    def __init__(self, recipe, format, bucket_size=None, **fields):
        """With no format, the optimizer is not the distributed one."""
        self.layer = moe_layer(recipe, **{"hidden_size": 16, "moe_ffn_hidden_size": 32} | fields)
        self.metadata = {"chained_optim_avoid_prefix": True} | (
            {"distrib_optim_sharding_type": format} if format else {}
        )
        shared = {"use_distributed_optimizer": format is not None}
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, overlap_grad_reduce=bucket_size is not None, bucket_size=bucket_size, **shared
        )
        self.model = DistributedDataParallel(self.layer.config, ddp, self.layer)
        settings = OptimizerConfig(lr=0.01, clip_grad=0, bf16=True, params_dtype=torch.bfloat16, **shared)
        self.optimizer = get_megatron_optimizer(settings, [self.model])

    def steps(self, *numbers):
        """Gradients follow from a parameter's name and the step, so that neither the layout nor the recipe matters."""
        first = parallel_state.get_expert_model_parallel_rank() * self.layer.num_local_experts
        for number in numbers:
            for name, parameter in by_grouped_name(self.layer).items():
                seed = sum(name.encode()) + (first if "experts" in name else 0) + 10_000 * number
                generator = torch.Generator().manual_seed(seed)
                parameter.main_grad.copy_(torch.randn(parameter.shape, generator=generator))
            self.optimizer.step()
        return self

    def weights(self):
        return {name: parameter.detach().clone() for name, parameter in by_grouped_name(self.layer).items()}

    def adam_states(self):
        groups = [(part.optimizer, group) for part in self.optimizer.chained_optimizers for group in part.param_groups]
        return [adam.state[parameter] for adam, group in groups for parameter in group["params"]]

    def state(self, **options):
        model = self.layer.sharded_state_dict()
        return {
            "model": model,
            "optimizer": self.optimizer.sharded_state_dict(model, metadata=self.metadata, **options),
        }

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(self.state(), str(folder))
        return self

    def load(self, folder):
        state = dist_checkpointing.load(self.state(is_loading=True), str(folder))
        self.layer.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return self
