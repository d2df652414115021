"""The in-memory model: dtypes, tensors, graphs and modules. Nothing here opens a file."""
