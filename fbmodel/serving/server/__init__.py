"""The server behind `fbmodel serve`: the Open Inference Protocol over REST and gRPC, and OpenAI's routes.

Importing this package loads nothing optional. `supervisor.serve` imports the stacks that are in use.
"""
