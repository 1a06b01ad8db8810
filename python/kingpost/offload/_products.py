"""A linear layer's product, from pieces of its matrix that lie on the device."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kingpost import _core
from kingpost.offload._encoding import BLOCK_COLUMNS, STRIP_ROWS, strips_in
from kingpost.offload._memory import offloader, site_of, stream_of
from kingpost.offload._read_ahead import Piece

EXPANSION_BYTES = 32 << 20

# In all of these, x is [tokens, columns] and `out` [tokens, rows], both contiguous.


def multiply_sixteen_bits(
    weights: Iterable[tuple[_core.OffloadWeight, _core.OffloadPart]],
    x: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """On a GPU. It takes a whole weight in both memories, or its parts."""
    kernels, workspace = offloader(x.device.index), None
    for weight, part in weights:
        if workspace is None:
            needed = kernels.linear_workspace(weight, x.data_ptr(), len(x))
            workspace = x.new_empty(needed, dtype=torch.uint8) if needed else out
        kernels.linear(
            weight,
            part,
            x.data_ptr(),
            len(x),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            workspace.data_ptr(),
            stream_of(x.device),
        )


def multiply_quantised(
    layout: _core.OffloadLayout,
    pieces: Iterable[Piece],
    x: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """It decodes each weight for every 8 tokens."""
    operands = x.data_ptr(), len(x), 0 if bias is None else bias.data_ptr(), out.data_ptr()
    for piece in pieces:
        _core.offload_multiply(layout, piece.native(), *operands, *site_of(x.device))


def multiply_expanded(
    layout: _core.OffloadLayout,
    pieces: Iterable[Piece],
    x: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """Decodes the matrix for torch's own product, in bands that depend on its shape alone."""
    rows, columns = out.shape[1], x.shape[1]
    strips, pitch = strips_in(rows), columns + -columns % BLOCK_COLUMNS
    bands = -(-strips // max(EXPANSION_BYTES // (2 * STRIP_ROWS * pitch), 1))
    height = -(-strips // bands)
    band = x.new_empty((height * STRIP_ROWS, pitch))
    for piece in pieces:
        first, piece_end = piece.first, piece.first + piece.strips
        while first < piece_end:
            start = first - first % height
            end = min(start + height, piece_end)
            place = band.data_ptr() + 2 * (first - start) * STRIP_ROWS * pitch
            _core.offload_expand(layout, piece.part(first, end).native(), place, *site_of(x.device))
            first = end
            if end in (start + height, strips):
                own = slice(start * STRIP_ROWS, min(end * STRIP_ROWS, rows))
                matrix = band[: own.stop - own.start, :columns]
                _multiply(x, matrix, None if bias is None else bias[own], out[:, own])


def _multiply(x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if x.is_cpu:
        with torch.autocast("cpu", enabled=False):
            sums = x.float() @ matrix.float().T
        out.copy_(sums if bias is None else sums + bias)
    elif bias is None:
        torch.mm(x, matrix.T, out=out)
    else:
        torch.addmm(bias, x, matrix.T, out=out)
