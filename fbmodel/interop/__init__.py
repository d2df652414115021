"""Where we meet other libraries: ONNX and its wire format, ONNX Runtime, torch and model-signing."""
