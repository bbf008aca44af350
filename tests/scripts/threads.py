"""A fresh process: Numba loads late, leaves torch's threads alone, and survives a fork."""

import sys

import torch

import torchprune_ds as tds


def count_kept(batch):
    return int(tds.top_k_mask(torch.rand(200_000), 17).sum())


if __name__ == "__main__":
    assert "numba" not in sys.modules
    for threads in (1, 2):
        torch.set_num_threads(threads)
        assert count_kept(None) == 17
        assert torch.get_num_threads() == threads
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=1, collate_fn=count_kept, timeout=120
    )
    assert list(loader) == [17, 17]
    print("ok")
