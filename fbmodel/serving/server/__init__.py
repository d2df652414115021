"""The server behind `fbmodel serve`: the Open Inference Protocol over REST and gRPC, and OpenAI's routes.

Importing this package loads nothing optional. `supervisor.serve` imports the stacks that are in use.
The `kserve` package is not among them, since importing it would double the time to start.
"""
