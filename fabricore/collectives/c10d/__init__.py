"""Where the communicator meets plain torch.distributed: a backend, the group that DDP gets, and stalls on gloo."""
