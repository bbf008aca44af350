import pytest

from torchprune_ds.kernels import masker


@pytest.fixture(autouse=True)
def small_weights_count_as_large(monkeypatch):
    """Only large tensors are watched for writes and have their memory reused."""
    monkeypatch.setattr(masker, "LARGE", 16)
    monkeypatch.setattr(masker, "RECYCLED", 16)
