"""Inference through torch's sparse kernels, for the layers where they win."""

import timeit
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..model.export import remove
from ..model.targets import Model

# Sparse storage is no smaller than dense from here on, so it is not worth timing.
MAX_DENSITY = 0.5
# The sparse product must win by more than a timing's noise.
REQUIRED_SPEEDUP = 1.2


class SparseLinear(nn.Linear):
    """A linear layer with a CSR weight. :func:`to_sparse` makes them."""

    # Three plain buffers, since a CSR tensor can be neither deep-copied nor saved by safetensors.
    row_starts: Tensor
    columns: Tensor
    values: Tensor

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape = self.out_features, self.in_features
        parts = self.row_starts, self.columns, self.values
        return torch.sparse_csr_tensor(*parts, shape, check_invariants=False)

    def forward(self, input: Tensor) -> Tensor:
        return _sparse_linear(input, self.weight, self.bias)


def to_sparse(model: Model, *, batch_size: int = 1, max_density: float | None = None) -> Model:
    """Bake the masks, and turn each ``nn.Linear`` that gains from it into a sparse one, in place.

    The result is for inference on the current device, in float32 or float64.

    Args:
        model: a masked model, or a plain one with zeros in its weights.
        batch_size: the number of rows that a layer will see at once. Each layer is timed both ways
            at this size.
        max_density: time nothing, and convert the layers that are at most this dense.
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    if max_density is not None and not 0 <= max_density <= 1:
        raise ValueError(f"max_density must lie between 0 and 1, got {max_density}")
    remove(model)
    # The encoder layer hands its children's weights to one dense kernel.
    encoders = (m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer))
    fused = {child for encoder in encoders for child in encoder.children()}
    limit = MAX_DENSITY if max_density is None else max_density
    for layer in model.modules():
        if type(layer) is not nn.Linear or layer in fused:
            continue
        dense = layer.weight.detach()
        if not isinstance(layer.weight, nn.Parameter) or dense.element_size() < 4:
            continue
        if not dense.numel() or dense.count_nonzero() > limit * dense.numel():
            continue
        sparse = _compress(dense)
        if max_density is not None or _is_faster(sparse, dense, batch_size):
            del layer.weight
            layer.register_buffer("row_starts", sparse.crow_indices().clone())
            layer.register_buffer("columns", sparse.col_indices().clone())
            layer.register_buffer("values", sparse.values().clone())
            layer.__class__ = SparseLinear
    return model


def _compress(dense: Tensor) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        csr = dense.to_sparse_csr()
    # The CPU kernels would convert 64-bit indices at every call.
    index = torch.int32 if dense.numel() < 2**31 else torch.int64
    rows, columns = csr.crow_indices().to(index), csr.col_indices().to(index)
    return torch.sparse_csr_tensor(rows, columns, csr.values(), csr.shape, check_invariants=False)


def _sparse_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = input.reshape(-1, input.shape[-1])
    output = torch.mv(weight, rows[0]) if len(rows) == 1 else (weight @ rows.T.contiguous()).T
    output = output.contiguous().view(*input.shape[:-1], weight.shape[0])
    return output if bias is None else output + bias


def _is_faster(sparse: Tensor, dense: Tensor, batch_size: int) -> bool:
    input = dense.new_ones(batch_size, dense.shape[1])

    def seconds(linear: Callable[..., Tensor], weight: Tensor) -> float:
        # Reading one value waits for the device.
        return min(timeit.repeat(lambda: linear(input, weight, None)[0, 0].item(), number=1))

    return REQUIRED_SPEEDUP * seconds(_sparse_linear, sparse) < seconds(nn.functional.linear, dense)
