"""Serve a folder of models: in this process, over the Open Inference Protocol, or on Ray Serve."""

from fbmodel.serving.ray_serve import ray_deployment
from fbmodel.serving.store import ModelStore, ServedModel

__all__ = ["ModelStore", "ServedModel", "ray_deployment"]
