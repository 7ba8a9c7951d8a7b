"""Make `a.data = b` an error if just one of them is quantized.

PyTorch would give a plain `a` the quantized tensor's null pointer, and the next read would crash the process. It asks
one operator for permission and never shows that to a subclass, so the answer has to come from a kernel.
"""

import torch
from torch import Tensor

from .classes import Wrapper

_OPERATOR = "aten::_has_compatible_shallow_copy_type"
_KEY = "PythonTLSSnapshot"  # Calls on plain tensors alone do not pass through it.
_original = torch.library.get_kernel(_OPERATOR, _KEY)


def _may_rebind(keys: torch.DispatchKeySet, tensor: Tensor, data: Tensor) -> bool:
    if (isinstance(tensor, Wrapper) or isinstance(data, Wrapper)) and type(tensor) is not type(data):
        return False
    return _original.call_boxed(keys, tensor, data)


_library = torch.library.Library("aten", "IMPL")
_library.impl(_OPERATOR, _may_rebind, _KEY, with_keyset=True)
