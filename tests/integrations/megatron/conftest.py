import pytest
import torch

from moe_fp8.integrations.megatron.cpu import emulate_cuda
from moe_fp8.training.world import process_group

if not torch.cuda.is_available():
    emulate_cuda()

from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

from moe_fp8.integrations.megatron import enable

try:
    from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker as forget_router_losses
except ImportError:
    from megatron.core.transformer.moe.moe_utils import get_moe_layer_wise_logging_tracker

    forget_router_losses = get_moe_layer_wise_logging_tracker().clear


@pytest.fixture(scope="session", autouse=True)
def one_rank():
    with process_group():
        parallel_state.initialize_model_parallel()
        enable()
        yield
        parallel_state.destroy_model_parallel()


@pytest.fixture(autouse=True)
def seeded(one_rank):
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    forget_router_losses()  # Their table keeps the size of the first model that ran.
    MoEAuxLossAutoScaler.main_loss_backward_scale = None  # A schedule cannot reuse one that a bare backward made.
