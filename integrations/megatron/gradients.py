"""Send parameter gradients straight into the `main_grad` buffers of Megatron's DDP."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...sinks import GradientSink, Write

_SET_BY_DDP = {"main_grad", "grad_added_to_main_grad"}
_MAIN_GRAD, _WRITTEN, _TRAINED = map(operator.attrgetter, ("main_grad", "grad_added_to_main_grad", "requires_grad"))


class MainGradSink(GradientSink):
    """With a `backlog`, the work is left there for the caller to do later."""

    def __init__(self, parameters: Sequence[Tensor], backlog: list[Callable[[], None]] | None) -> None:
        self.parameters = parameters
        self.backlog = backlog

    @staticmethod
    def fits(parameters: Sequence[Tensor]) -> bool:
        """Anything but Megatron's DDP, and a mix of frozen and trained experts, gets ordinary gradients."""
        return all(
            parameter.requires_grad
            and vars(parameter).keys() >= _SET_BY_DDP
            and "__fsdp_param__" not in vars(parameter)
            for parameter in parameters
        )

    def accept(self, write: Write) -> None:
        if self.backlog is None:
            self._write(write)
        else:
            self.backlog.append(lambda: self._write(write))

    def placeholders(self, parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        return unread_gradients(parameters) if self.backlog is None else super().placeholders(parameters)

    def _write(self, write: Write) -> None:
        # DDP clears this flag when it zeroes the buffer.
        written = list(map(_WRITTEN, self.parameters))
        write(list(map(_MAIN_GRAD, self.parameters)), any(written))
        if not all(written):
            for parameter in self.parameters:
                vars(parameter)["grad_added_to_main_grad"] = True


class LedSink(MainGradSink):
    """Only the first expert's parameter passes through autograd. When its gradient is ready, so are the others'.

    Autograd and DDP's hook cost the host about 20 µs a parameter, which with many experts exceeds the GPU's time.
    """

    def __init__(self, parameters: Sequence[Tensor], ddp: Any) -> None:
        super().__init__(parameters, None)
        self._ddp, self._due = ddp, False
        # In the order of DDP's buckets.
        self._followers = [(parameter, ddp._make_backward_post_hook(parameter)) for parameter in parameters[:0:-1]]
        # The garbage collector cannot see through this kind of hook, so the model would never be freed.
        method = weakref.WeakMethod(self._tell_ddp)
        parameters[0].register_post_accumulate_grad_hook(lambda leader: tell(leader) if (tell := method()) else None)

    def serves(self, parameters: Sequence[Tensor]) -> bool:
        return all(map(operator.is_, parameters, self.parameters)) and all(map(_TRAINED, parameters))

    def inputs(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        return parameters[:1]

    def accept(self, write: Write) -> None:
        super().accept(write)
        self._due = True

    def _tell_ddp(self, leader: Tensor) -> None:
        due, self._due = self._due, False
        # At any other time, DDP's hook only drops the placeholder.
        if (
            due
            and self._ddp.ddp_config.overlap_grad_reduce
            and self._ddp.param_to_bucket_group[leader].is_last_microbatch
        ):
            for parameter, hook in self._followers:
                parameter.grad = leader.grad
                hook()


def unread_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    """DDP's hook insists on a `.grad`, and then drops it. Autograd keeps an alias without copying it."""
    scratch = torch.empty_like(parameters[0])
    return [scratch, *(scratch.detach() for _ in parameters[1:])]
