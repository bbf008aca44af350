"""What differs between devices."""

import torch
from torch import Tensor


def float64_device(tensor: Tensor) -> torch.device:
    """Where to do wide arithmetic or linear algebra. MPS has no float64, and a very slow QR."""
    return torch.device("cpu") if tensor.is_mps else tensor.device


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy to CUDA may run ahead of the host. To MPS it could read a batch that is gone."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")
