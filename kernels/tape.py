"""Record the allocations and launches of a function once, and replay them for any number of rows.

Working out a launch takes the host several times as long as making it. A replay is a generated function that
checks its arguments, and then only allocates, launches and frees.
"""

import collections
import functools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from . import dispatch
from .direct import call_of
from .symbols import Buffer, Size, real

Result = TypeVar("Result")
_MISFIT = object()
# What Inductor calls. It takes a third of the time of `empty`.
_EMPTY = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def _parts(value: Any) -> Iterable[Any] | None:
    """Tuples, lists and dataclasses that cannot be hashed may hold tensors. Everything else is a constant."""
    if isinstance(value, tuple | list):
        return value
    return vars(value).values() if value.__hash__ is None and not isinstance(value, Size) else None


def _rebuild(container: Any, parts: list[Any]) -> Any:
    return type(container)(parts) if type(container) in (tuple, list) else type(container)(*parts)


def _real(value: Any) -> Any:
    return real(value) if (parts := _parts(value)) is None else _rebuild(value, [*map(_real, parts)])


class Tape:
    def __init__(self) -> None:
        self.inputs: list[Buffer] = []
        self.entry: list[str] = []  # Unpacks the arguments, and checks that they are of the recorded kind.
        self.conditions: dict[str, None] = {}  # What must hold of the inputs' sizes, in order.
        self.steps: list[str] = []
        self.constants: dict[str, Any] = {"torch": torch, "misfit": _MISFIT, "empty": _EMPTY}

    def _require(self, condition: str) -> None:
        self.entry.append(f"if not ({condition}): return misfit")

    def _stand_in(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            index = len(self.inputs)
            self._require(f"getattr(i{index} := {name}, 'dtype', None) is {self._constant(value.dtype)}")
            self._require(f"(p{index} := {name}.data_ptr()) % 16 {'!=' if value.data_ptr() % 16 else '=='} 0")
            shape = tuple(Size(self, size, f"s{index}_{dim}") for dim, size in enumerate(value.shape))
            self.inputs.append(Buffer(self, value, f"i{index}", f"p{index}", shape))
            return self.inputs[-1]
        if (parts := _parts(value)) is None:
            known = self._constant(value)
            self._require(f"{name} is {known}" + f" or {name} == {known}" * (value is not None))
            return value
        parts = {f"{name}_{index}": part for index, part in enumerate(parts)}
        items = name if isinstance(value, tuple) else f"vars({name}).values()"
        self._require(f"type({name}) is {self._constant(type(value))} and len({items}) == {len(parts)}")
        self.entry.append(f"[{', '.join(parts)}] = {items}")
        return _rebuild(value, [self._stand_in(part, own) for own, part in parts.items()])

    def _constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def _source(self, value: Any, addresses: bool = False) -> str:
        """A compiled kernel takes `addresses` and plain tuples sooner than it takes tensors and named ones."""
        if addresses and isinstance(value, Buffer):
            return value.pointer
        if value is None or isinstance(value, Size | Buffer):
            return repr(value)
        if (parts := _parts(value)) is None:
            return self._constant(value)
        addresses = addresses and isinstance(value, tuple)
        listed = "".join(f"{self._source(part, addresses)}, " for part in parts)
        plain = addresses or type(value) in (tuple, list)
        return f"({listed})" if plain else f"{self._constant(type(value))}({listed})"

    def launch(self, kernel: Any, grid: tuple[Any, Any], arguments: Sequence[Any], options: dict[str, Any]) -> None:
        free = getattr(kernel, "do_not_specialize", kernel.arg_names)
        pairs = zip(kernel.arg_names, arguments, strict=True)
        arguments = tuple(
            int(value) if isinstance(value, Size) and (constant or name not in free) else value
            for (name, value), constant in zip(pairs, dispatch.constants(kernel.fn), strict=True)
        )
        device = self.inputs[0].device
        compiled = dispatch.launch(kernel, device, _real(grid), _real(arguments), options)
        if compiled is None:  # Triton's interpreter.
            call = self._constant(functools.partial(dispatch.launch, kernel, device, options=options))
            self.steps.append(f"{call}({grid}, {self._source(arguments)})")
            return
        direct = call_of(compiled, _real(arguments))
        listed = [*map(repr, grid), "1", "stream", *map(self._constant, direct.leading)]
        for position, value in enumerate(arguments):
            if encoder := direct.encoders.get(position):
                listed.append(f"*{self._constant(encoder)}({value.base.data_ptr()}, *{tuple(value.shape)})")
            else:
                listed.append(self._source(value, addresses=True))
        self.steps.append(f"{self._constant(direct.function)}({', '.join(listed)})")
        self.constants["current_stream"] = triton.runtime.driver.active.get_current_stream

    def record(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Callable[..., Any]]:
        """Return the function's result, and its replay."""
        token = dispatch.recorder.set(self.launch)
        try:
            result = function(*self._stand_in(arguments, "a"))
        finally:
            dispatch.recorder.reset(token)
        body, later = list[str](), set[str]()
        for step in reversed([*self.steps, f"return {self._source(result)}"]):
            last_used = set(re.findall(r"\bt\d+\b", step)) - later
            body += [f"del {', '.join(last_used)}"] * bool(body and last_used) + [step]
            later |= last_used
        text, device = "\n".join([*self.conditions, *body]), self.inputs[0].value.get_device()
        self.entry += [f"{buffer.shape} = {buffer}.shape" for i, buffer in enumerate(self.inputs) if f"s{i}_" in text]
        self._require(" and ".join([f"i0.get_device() == {device}", *self.conditions]))
        self.entry += [f"stream = current_stream({device})"] * ("current_stream" in self.constants)
        self.inputs.clear()  # They refer to this tape, and would keep their tensors until the next garbage collection.
        source = "\n ".join(["def replay(a):", *self.entry, *reversed(body)])
        exec(compile(source, f"<replay of {function.__name__}>", "exec"), self.constants)
        return _real(result), self.constants["replay"]


@functools.lru_cache(maxsize=1024)
def _replays(function: Callable[..., Any], kind: Hashable) -> collections.deque[Callable[..., Any]]:
    return collections.deque(maxlen=64)


def replay(function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, which may only allocate and launch, on the current device.

    The first argument is a constant that tells most calls apart. Tensors are contiguous, and the function must not
    compare them by identity.
    """
    replays = _replays(function, arguments[0])
    for recorded in tuple(replays):  # Another thread may add one.
        if (result := recorded(arguments)) is not _MISFIT:
            return result
    result, recorded = Tape().record(function, arguments)
    replays.appendleft(recorded)
    return result
