"""The backend for `torch.distributed`, beside Gloo."""
