"""Send parameter gradients straight into the `main_grad` buffers of Megatron's DDP."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...sinks import GradientSink, Write

_SET_BY_DDP = {"main_grad", "grad_added_to_main_grad"}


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
        states = [vars(parameter) for parameter in self.parameters]
        # DDP clears this flag when it zeroes the buffer.
        written = any(state["grad_added_to_main_grad"] for state in states)
        write([state["main_grad"] for state in states], written)
        for state in states:
            state["grad_added_to_main_grad"] = True


def unread_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    """DDP's hook insists on a `.grad`, and then drops it. Autograd keeps an alias without copying it."""
    scratch = torch.empty_like(parameters[0])
    return [scratch.detach() for _ in parameters]
