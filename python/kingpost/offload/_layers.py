"""Modules over offloaded weights."""

from typing import Any

import torch
from torch import Tensor

from kingpost.offload._weight import Weight


class _OverWeight(torch.nn.Module):
    def __init__(self, matrix: Weight) -> None:
        super().__init__()
        if not isinstance(matrix, Weight):
            raise TypeError(f"matrix must be an offload.Weight, not {type(matrix).__name__}")
        self.matrix = matrix

    @property
    def weight(self) -> Tensor:
        """A copy of the matrix on the CPU."""
        return self.matrix.to_tensor()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def extra_repr(self) -> str:
        rows, columns = self.matrix.shape
        return f"{rows} x {columns}, host_rows={self.matrix.host_rows}, packed={self.matrix.packed}"


class Linear(_OverWeight):
    """torch.nn.Linear for inference, with its matrix in both memories."""

    def __init__(self, matrix: Weight, bias: Tensor | None = None) -> None:
        super().__init__(matrix)
        self.out_features, self.in_features = matrix.shape
        self.bias = None
        if bias is not None:
            self.bias = torch.nn.Parameter(bias.detach().to(matrix.device), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix.linear(x, self.bias)


class Embedding(_OverWeight):
    """torch.nn.Embedding for inference. It may share its matrix with a Linear."""

    def __init__(self, matrix: Weight) -> None:
        super().__init__(matrix)
        self.num_embeddings, self.embedding_dim = matrix.shape

    def forward(self, indices: Tensor) -> Tensor:
        return self.matrix.look_up(indices)
