"""Each library's quickest way to do the same things with a file of tensors.

A contender imports its library when it is made, and leaves out what it cannot do.
"""

import mmap
import os

import numpy as np


class Fbmodel:
    suffix = "fbm"

    def __init__(self):
        import fbmodel

        self.save, self.open, self.verify = fbmodel.save, fbmodel.load, fbmodel.verify
        self.convert, self.identify = fbmodel.convert, fbmodel.identify

    def one(self, path, name):
        return self.open(path).tensors[name]

    def all(self, path):
        return list(self.open(path).tensors.values())

    def prefetch(self, path):
        loaded = self.open(path)
        loaded.prefetch()
        return loaded


class SafetensorsNumpy:
    """Its tensors are copies."""

    suffix, framework = "safetensors", "np"

    def __init__(self):
        import safetensors.numpy

        self.save, self._safe_open = safetensors.numpy.save_file, safetensors.safe_open

    def open(self, path):
        return self._safe_open(path, self.framework)

    def one(self, path, name):
        return self.open(path).get_tensor(name)

    def all(self, path):
        return list(self.open(path).get_tensors().values())


class SafetensorsTorch(SafetensorsNumpy):
    framework = "pt"

    def __init__(self):
        import safetensors.torch

        self.save, self._safe_open = safetensors.torch.save_file, safetensors.safe_open

    def own_form(self, arrays):
        from fbmodel.interop.torch_tensors import to_torch

        return {name: to_torch(array) for name, array in arrays.items()}


class Ztensor:
    suffix = "zt"

    def __init__(self):
        import ztensor

        self.open, self.convert, self.identify, self._library = (
            ztensor.open,
            ztensor.convert,
            ztensor.detect,
            ztensor,
        )

    def save(self, arrays, path):
        # Its default, the canonical form, pads every tensor to 64 KiB.
        with self._library.Writer(path, canonical=False, align=4096) as writer:
            for name, array in arrays.items():
                dtype = {"float32": "f32", "int64": "i64", "bfloat16": "bf16"}[array.dtype.name]
                writer.add(name, array.reshape(-1).view(np.uint8), list(array.shape), dtype)

    def verify(self, path):
        return self._library.verify(path, deep=True)

    def one(self, path, name):
        return self._view(self.open(path)[name])

    def all(self, path):
        return [self._view(tensor) for tensor in self.open(path).values()]

    @staticmethod
    def _view(tensor):
        # numpy has no bfloat16 of its own.
        return np.frombuffer(tensor, np.uint8) if tensor.dtype == "bf16" else np.from_dlpack(tensor)


class Gguf:
    suffix = "gguf"

    def __init__(self):
        import gguf

        self.open, self._library = gguf.GGUFReader, gguf

    def save(self, arrays, path):
        writer = self._library.GGUFWriter(path, "bench")
        for name, array in arrays.items():
            if array.dtype.name == "bfloat16":
                writer.add_tensor(
                    name, array.view(np.uint8), raw_dtype=self._library.GGMLQuantizationType.BF16
                )
            else:
                writer.add_tensor(name, array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def one(self, path, name):
        return next(tensor.data for tensor in self.open(path).tensors if tensor.name == name)

    def all(self, path):
        return [tensor.data for tensor in self.open(path).tensors]


class TorchLoad:
    suffix = "pt"
    own_form = SafetensorsTorch.own_form

    def __init__(self):
        import torch

        torch.serialization.set_crc32_options(False)
        self.save, self._load = torch.save, torch.load

    def open(self, path):
        return self._load(path, mmap=True, weights_only=True)

    def one(self, path, name):
        return self.open(path)[name]

    def all(self, path):
        return list(self.open(path).values())


class Limit:
    """The same bytes with no format at all: bare mmap, plain write, plain read, plain copy and bare XXH3."""

    suffix = "raw"

    def save(self, arrays, path):
        with open(path, "wb", buffering=1 << 20) as file:
            for array in arrays.values():
                file.write(array.reshape(-1).view(np.uint8))

    def open(self, path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        finally:
            os.close(descriptor)

    def bytes_of(self, path):
        return [np.frombuffer(self.open(path), np.uint8)]

    def prefetch(self, path):
        chunk = bytearray(1 << 20)
        with open(path, "rb", buffering=0) as file:
            while file.readinto(chunk):
                pass

    def verify(self, path):
        import xxhash

        return xxhash.xxh3_64_intdigest(self.open(path))

    def convert(self, source, target):
        import shutil

        shutil.copyfile(source, target)


CONTENDERS = {
    "fbmodel": Fbmodel,
    "safetensors numpy": SafetensorsNumpy,
    "safetensors torch": SafetensorsTorch,
    "ztensor": Ztensor,
    "gguf": Gguf,
    "torch.load": TorchLoad,
    "limit": Limit,
}
