"""opframe inside PyTorch: an op as a function of tensors, and a net as a module."""

import importlib.util

from opframe.errors import missing_extra

if importlib.util.find_spec("torch") is None:
    raise missing_extra("opframe.interop.torch", "torch")

from opframe.interop.torch.modules import torch_module
from opframe.interop.torch.operators import torch_op

__all__ = ["torch_module", "torch_op"]
