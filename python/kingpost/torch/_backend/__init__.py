"""The torch.distributed backend: a process group in Python, so that no libtorch is linked."""
