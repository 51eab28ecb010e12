"""The stand-in's device memory, as the CPU sees it."""

import ctypes
from enum import IntEnum

import torch
from torch import Tensor

CPU = torch.device("cpu")
runtime = ctypes.CDLL("libcuda.so.1")


class Memory(IntEnum):
    PAGEABLE = 0
    PINNED = 1
    DEVICE = 2


def memory_of(tensor):
    return Memory(runtime.memory_type(ctypes.c_void_p(tensor.data_ptr())))


def on_host(tensor):
    """A CPU tensor on the same bytes. It does not keep them alive."""
    if tensor.numel() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return view.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())


class HostCall:
    """One call of an operator, whose tensors are passed to the CPU's kernel and back."""

    def __init__(self, args, kwargs):
        #: Each tensor that was given and its view, by the id of the view.
        self._tensors = {}
        self.args = _map_tensors(self._to_host, args)
        self.kwargs = {name: _map_tensors(self._to_host, it) for name, it in kwargs.items()}
        # CUDA's operators take a single number from the CPU too.
        self.devices = {it.device for it, _ in self._tensors.values() if it.is_cuda or it.dim()}
        self.device = kwargs.get("device") or next(it for it in self.devices if it.type == "cuda")
        if "device" in kwargs:
            self.kwargs["device"] = CPU

    def run(self, operator):
        results = operator(*self.args, **self.kwargs)
        for tensor, view in self._tensors.values():
            if tensor.shape != view.shape:  # The kernel has resized an `out` argument.
                on_host(tensor.resize_(view.shape)).copy_(view)
        return _map_tensors(self._to_device, results)

    def _to_host(self, tensor):
        view = on_host(tensor) if tensor.is_cuda else tensor
        self._tensors[id(view)] = tensor, view
        return view

    def _to_device(self, result):
        if id(result) in self._tensors:
            return self._tensors[id(result)][0]
        shape, strides = result.shape, result.stride()
        tensor = torch.empty_strided(shape, strides, dtype=result.dtype, device=self.device)
        on_host(tensor).copy_(result)
        return tensor


def _map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return value
