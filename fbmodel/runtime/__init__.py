"""Run a model on ONNX Runtime, which reads the weights from our mapping."""
