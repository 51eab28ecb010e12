"""Gives each of torch's CUDA operators its CPU kernel, and the rules that only CUDA has."""

import threading
import warnings

import torch

from cuda_stand_in import generators, nccl, recurrent
from cuda_stand_in.memory import HostCall, Memory, memory_of

#: These launch no kernel, so torch's own code for CUDA runs.
_NATIVE = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_pin_memory",
    "_reshape_alias",
    "as_strided",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "resize_as_",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}
#: These are not listed as CUDA's, because they choose a kernel by themselves.
_CHOOSE_A_KERNEL = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
_INDEXING = {"index", "_index_put_impl_"}
#: Their result is a Python value, or its shape depends on values on the device.
_READ_THE_DEVICE = {
    "_unique",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
_FUSED_STEPS = {"_fused_sgd_", "_fused_adam_", "_fused_adamw_"}
_CONVOLUTIONS = {"convolution", "convolution_backward"}

#: As in cuDNN, each thread has its own memory of the convolutions that it has met.
_known_convolutions = set()

_libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "c10d")}


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that kernels are being replaced.
        for full_name in torch._C._dispatch_get_all_op_names():
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
            if has_kernel or full_name in _CHOOSE_A_KERNEL:
                _replace_kernel(full_name)
        for name, kernel in recurrent.KERNELS.items():
            _libraries["aten"].impl(name, kernel, "AutogradCUDA")
            _libraries["aten"].impl(name, kernel, "CUDA", allow_override=True)  # for inference
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def on_search():
    """This is called wherever cuDNN would search for an algorithm. A watch replaces it."""


def _replace_kernel(full_name):
    namespace, _, name_and_overload = full_name.partition("::")
    name, _, overload = name_and_overload.partition(".")
    if namespace not in _libraries or name in _NATIVE or name_and_overload in recurrent.KERNELS:
        return
    run = nccl.communicate if namespace == "c10d" else _compute

    def kernel(*args, **kwargs):
        overloads = getattr(getattr(torch.ops, namespace), name)
        return run(name, getattr(overloads, overload or "default"), args, kwargs)

    _libraries[namespace].impl(name_and_overload, kernel, "CUDA", allow_override=True)


def _compute(name, operator, args, kwargs):
    call = HostCall(args, kwargs)
    may_mix_devices = name == "copy_" or name in _INDEXING or name.startswith("_foreach")
    if len(call.devices) > 1 and not may_mix_devices:
        raise RuntimeError(f"{name} expected all tensors on the same device, not {call.devices}")
    if name in _FUSED_STEPS:
        _check_same_layouts(*args[:3])
    if name in _CONVOLUTIONS:
        _look_up_convolution(name, args)
    if _makes_the_host_wait(name, args, kwargs):
        # That is how CUDA's kernels wait, and what `torch.cuda.set_sync_debug_mode` reports.
        torch.cuda.current_stream(call.device).synchronize()
    return call.run(generators.with_generator(operator, call))


def _look_up_convolution(name, args):
    forms = [(it.shape, it.dtype) for it in args if isinstance(it, torch.Tensor)]
    convolution = (threading.get_native_id(), name, *forms)
    if convolution not in _known_convolutions:
        _known_convolutions.add(convolution)
        on_search()


def _makes_the_host_wait(name, args, kwargs):
    if name == "copy_":
        return _is_blocking_copy(*args, **kwargs)
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        return any(it.dtype == torch.bool or (it.dim() and not it.is_cuda) for it in indices)
    return name in _READ_THE_DEVICE


def _is_blocking_copy(target, source, non_blocking=False):
    if target.is_cuda == source.is_cuda or target.numel() == 0:
        return False
    memory = memory_of(source if target.is_cuda else target)
    if memory is Memory.DEVICE:
        return False  # Gloo gives DDP its result as a CPU tensor on the device's own bytes.
    return not non_blocking or memory is Memory.PAGEABLE


def _check_same_layouts(*lists):
    """CUDA's fused steps insist on this. The CPU's would silently mix up the elements."""

    def layout(tensor):
        sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.dtype, *(stride for size, stride in sizes_and_strides if size != 1)

    for tensors in zip(*filter(None, lists), strict=True):
        if len(set(map(layout, tensors))) > 1:
            raise RuntimeError("params, grads and state must have the same dtype and layout")
