"""Inference through torch's sparse kernels, for the layers where they win."""

import timeit
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..model.removal import remove
from ..model.targets import Model

# Sparse storage is no smaller than dense from here on, so it is not worth timing.
MAX_DENSITY = 0.5
# The sparse product must win by more than a timing's noise.
REQUIRED_SPEEDUP = 1.2
PARTS = ("row_starts", "columns", "values")


class SparseLinear(nn.Linear):
    """A linear layer with a CSR weight. :func:`to_sparse` makes them.

    Its state dict is the dense layer's, so it loads whichever layers another model converted.
    """

    # Three plain buffers, since a CSR tensor can be neither deep-copied nor exported.
    row_starts: Tensor
    columns: Tensor
    values: Tensor
    # Whether the dense layer stored (inputs, outputs), as GPT-2's Conv1D does.
    transposed = False

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        matrix = self._matrix(self.row_starts, self.columns, self.values)
        return matrix.t() if self.transposed else matrix

    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            matrix = self._matrix(self.row_starts, self.columns, self.values)
            return _sparse_linear(input, matrix, self.bias)
        # The same product from strided tensors, which is all that a tracer takes.
        output = nn.functional.embedding_bag(
            self.columns,
            input.reshape(-1, self.in_features).T.contiguous(),
            self.row_starts[:-1],
            mode="sum",
            per_sample_weights=self.values,
        )
        return _like_input(output.T, input, self.bias)

    def store(self, matrix: Tensor) -> None:
        parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        for name, part in zip(PARTS, parts, strict=True):
            self.register_buffer(name, part.clone(), persistent=False)

    def _matrix(self, row_starts: Tensor, columns: Tensor, values: Tensor) -> Tensor:
        shape = self.out_features, self.in_features
        return torch.sparse_csr_tensor(row_starts, columns, values, shape, check_invariants=False)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state[prefix + "weight"] = self.weight.to_dense().contiguous()
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, missing, _, errors = args
        shape = self.weight.shape
        dense = state.pop(prefix + "weight", None)
        # The first format of state dicts holds the three buffers.
        if all(prefix + name in state for name in PARTS):
            starts, columns, values = (state.pop(prefix + name) for name in PARTS)
            dense = torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=True)
        if dense is None:
            missing.append(prefix + "weight")
        elif dense.shape != shape:
            errors.append(f"{prefix}weight is {tuple(dense.shape)}, not {tuple(shape)}")
        else:
            dense = dense.detach().to_dense().to(self.values)
            self.store(_compress(dense.T if self.transposed else dense))
        super()._load_from_state_dict(state, prefix, *args)


def to_sparse(model: Model, *, batch_size: int = 1, max_density: float | None = None) -> Model:
    """Bake the masks, and turn each linear layer that gains from it into a sparse one, in place.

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
        transposed = type(layer).__name__ == "Conv1D"
        if not (type(layer) is nn.Linear or transposed) or layer in fused:
            continue
        weight = layer.weight
        if not isinstance(weight, nn.Parameter) or weight.dim() != 2 or weight.element_size() < 4:
            continue
        dense = weight.detach().T if transposed else weight.detach()
        if not dense.numel() or dense.count_nonzero() > limit * dense.numel():
            continue
        sparse = _compress(dense)
        if max_density is not None or _is_faster(sparse, dense, batch_size):
            del layer.weight
            layer.__class__ = SparseLinear
            assert isinstance(layer, SparseLinear)
            layer.transposed, (layer.out_features, layer.in_features) = transposed, dense.shape
            layer.store(sparse)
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
    return _like_input(output, input, bias)


def _like_input(rows: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
    output = rows.contiguous().view(*input.shape[:-1], rows.shape[-1])
    return output if bias is None else output + bias


def _is_faster(sparse: Tensor, dense: Tensor, batch_size: int) -> bool:
    input = dense.new_ones(batch_size, dense.shape[1])

    def seconds(linear: Callable[..., Tensor], weight: Tensor) -> float:
        # Reading one value waits for the device.
        return min(timeit.repeat(lambda: linear(input, weight, None)[0, 0].item(), number=1))

    return REQUIRED_SPEEDUP * seconds(_sparse_linear, sparse) < seconds(nn.functional.linear, dense)
