"""The allocation of the kernels' results."""

import numpy as np
import torch

from te_backend.ops.memory import new_matrix, new_vector


def test_sizes_may_be_numpys_integers(device):
    """A sweep puts them into a config, from which the number of the experts' rows is computed."""
    like, rows, cols = torch.empty(0, device=device), np.int64(6), np.int32(4)
    vector, matrix = new_vector(like, rows, torch.int32), new_matrix(like, rows, cols, torch.half)
    assert (vector.shape, vector.dtype, vector.device) == ((6,), torch.int32, like.device)
    assert (matrix.shape, matrix.stride(), matrix.dtype) == ((6, 4), (4, 1), torch.half)
