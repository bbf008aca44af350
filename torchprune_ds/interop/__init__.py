"""What ``torch.nn.utils.prune`` calls."""
