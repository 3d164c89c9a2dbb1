"""Row n of a loader's data is item n of its data set, however the loader was made."""

import numpy as np
import pytest
import torch
from torch.utils import data

import jaxcov

X, Y = np.arange(60, dtype=np.float32).reshape(10, 2, 3), np.arange(10) % 3
ITEMS = data.TensorDataset(torch.tensor(X), torch.tensor(Y))


class OwnLoader(data.DataLoader):
    pass


@pytest.mark.parametrize(
    "loader",
    [
        OwnLoader(ITEMS, 4, shuffle=True, drop_last=True),
        data.DataLoader(ITEMS, batch_sampler=data.BatchSampler(data.RandomSampler(ITEMS), 4, True)),
        data.DataLoader(ITEMS, batch_size=None, shuffle=True),
        data.DataLoader(ITEMS, 4, sampler=data.DistributedSampler(ITEMS, 1, 0)),
        data.DataLoader(ITEMS, batch_size=None, sampler=data.BatchSampler(range(10), 4, False)),
    ],
)
def test_no_row_is_moved_or_lost(loader):
    read = jaxcov.load_data(loader)
    np.testing.assert_array_equal(read.x, X)
    np.testing.assert_array_equal(read.y, Y)
