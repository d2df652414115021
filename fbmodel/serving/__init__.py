"""Serve a folder of models: in this process, over the Open Inference Protocol, or on Ray Serve."""

from fbmodel.serving.ray_serve import ray_deployment
from fbmodel.serving.served import ServedModel
from fbmodel.serving.store import ModelStore

__all__ = ["ModelStore", "ServedModel", "ray_deployment"]
