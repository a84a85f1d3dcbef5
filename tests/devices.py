"""A stand-in for an accelerator. Its tensors are the CPU's, with a tag, and each torch call is checked as CUDA would."""

import traceback

import torch as th
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

DEVICE = th.device("mps", 0)  # SB3 turns "cuda" into "cpu" where there is none
MAY_MIX = {"copy_", "view_as", "expand_as", "_has_compatible_shallow_copy_type", "__set__", "grad", "backward", "module_load"}


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "_on_device", False)


class PretendDevice(TorchFunctionMode):
    """``faults`` are the calls that mix devices, hand NumPy a device's tensor, or put float64 there, which MPS lacks."""

    def __init__(self, as_default=False):
        super().__init__()
        self.as_default, self.faults = as_default, set()

    def _fault(self, kind):
        frames = [frame for frame in traceback.extract_stack() if "sb3_crpn" in frame.filename]
        self.faults |= {f"{kind} at {frame.filename}:{frame.lineno}" for frame in frames[-1:]}

    def _placed(self, result, there):
        for tensor in tree_leaves(result) if there else ():
            if isinstance(tensor, th.Tensor):
                tensor.untyped_storage()._on_device = True
                if tensor.dtype == th.float64:
                    self._fault("float64")
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, th.Tensor)]
        there = any(map(is_there, tensors))
        if name == "__get__" and function.__self__ is th.Tensor.device and there:
            return DEVICE
        if name == "_parse_to":
            return function(*args, **kwargs)
        if self.as_default and function in _device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = DEVICE
        if name in ("to", "cpu") or kwargs.get("device") is not None:
            named = [each for each in (*args[1:], kwargs.get("device")) if isinstance(each, str | th.device)]
            target = th.device(named[0]).type != "cpu" if named else name == "to" and is_there(tensors[-1])
            args = ["cpu" if isinstance(each, str | th.device) else each for each in args]
            result = function(*args, **kwargs | dict.fromkeys(kwargs.keys() & {"device"}, "cpu"))
            shared = name in ("to", "cpu", "as_tensor") and target != (bool(tensors) and is_there(tensors[0]))
            return self._placed(result.clone() if shared else result, target)
        if there and name in ("numpy", "__array__"):
            self._fault("numpy")
        if there and name in ("__getitem__", "__setitem__") and is_there(args[0]):  # an index may be on the host
            tensors = [each for each in (args[0], *args[2:]) if isinstance(each, th.Tensor)]
        if there and name not in MAY_MIX and any(each.ndim and not is_there(each) for each in tensors):
            self._fault(f"mixed {name}")
        follows_first = name in ("copy_", "view_as", "expand_as")
        return self._placed(function(*args, **kwargs), is_there(args[0]) if follows_first else there)
