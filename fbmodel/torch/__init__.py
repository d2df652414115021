"""Capture a PyTorch module as a model, and load weights into one."""

from fbmodel.errors import require

require("torch", "torch")

from fbmodel.torch.capturing import capture  # noqa: E402
from fbmodel.torch.loading import load_into  # noqa: E402
from fbmodel.torch.weights import state_dict  # noqa: E402

__all__ = ["capture", "load_into", "state_dict"]
