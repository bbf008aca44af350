"""A fresh process: Numba loads late, leaves torch's threads alone, and survives a fork."""

import contextlib
import multiprocessing
import os
import sys

import torch

import torchprune_ds as tds


def count_kept(batch):
    return int(tds.top_k_mask(torch.rand(200_000), 17).sum())


def masked_step(_=None):
    # Large enough for the loops to use threads, and small enough for torch's own not to.
    layer = tds.double_score(torch.nn.Linear(128, 256, bias=False), amount=100)
    layer.weight.backward(torch.ones(256, 128))
    return int((layer.weight.detach().numpy() == 0).sum())


def thread_count():
    return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0


if __name__ == "__main__":
    assert "numba" not in sys.modules
    for threads in (1, 2):
        torch.set_num_threads(threads)
        assert count_kept(None) == 17
        assert torch.get_num_threads() == threads
    from torchprune_ds.kernels import threads

    assert sys.platform != "linux" or threads.threads_for(200_000) == 2
    before = thread_count()
    assert masked_step() == 100 and thread_count() == before
    with contextlib.suppress(ValueError):
        raise AssertionError(f"Numba started a pool: {sys.modules['numba'].threading_layer()}")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(masked_step).get(timeout=120) == 100
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=1, collate_fn=count_kept, timeout=120
    )
    assert list(loader) == [17, 17]
    print("ok")
