"""The checkpoint that a built file holds, without PyTorch: for a folder, a new build or `from_pretrained`."""
