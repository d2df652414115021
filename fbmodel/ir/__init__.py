"""The in-memory model: dtypes, tensors, graphs and modules. Nothing here does I/O."""
