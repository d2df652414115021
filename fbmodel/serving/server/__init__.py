"""The Open Inference Protocol server behind `fbmodel serve`, built from the kserve SDK's parts.

Importing this package loads nothing optional. `supervisor.serve` imports the other modules, once it has
made the process ready for them.
"""
