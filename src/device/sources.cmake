# Channels for kernels, and the fused operations.
