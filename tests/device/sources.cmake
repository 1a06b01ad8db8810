# The tests of the device API and of the fused operations.
