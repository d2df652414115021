"""Our IR to and from other libraries' objects: ONNX messages and torch tensors."""
