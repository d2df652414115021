"""The Open Inference Protocol of KServe and Triton, for tensors: REST under /v2, and gRPC."""
