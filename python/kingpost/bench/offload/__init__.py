"""Times kingpost.offload beside its bounds and its peers."""
