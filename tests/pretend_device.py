"""A second device for machines that have none. Its values live in CPU tensors, and every operation
checks, by CUDA's rules, that its tensors are on one device.

It relies on a private, process-wide hook of torch's, so it runs in a process of its own. It cannot
see cuDNN, NCCL, streams or a mix-up between two GPUs.
"""

import multiprocessing
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
DEVICE, CPU, aten = torch.device("pretend:0"), torch.device("cpu"), torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
NEED_THE_NUMBERS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
TRAFFIC = Counter()  # "sent": copies to the device. "waits": times that CUDA would block the host.


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.values_on_cpu = values
        return tensor

    def __deepcopy__(self, memo):  # torch's own would read the storage, and there is none
        twin = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin

    def tolist(self):
        TRAFFIC["waits"] += 1
        return self.values_on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


class Pretending(TorchDispatchMode):
    """Also sees the operations that make a tensor out of nothing."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


class ActorsEncoder(torch.nn.Flatten):
    """Takes the pretence into an actor's process, and notes in `path` where that infers."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def __setstate__(self, state):
        super().__setstate__(state)
        if multiprocessing.parent_process():
            Pretending().__enter__()

    def forward(self, obs):
        if multiprocessing.parent_process():
            self.path.write_text(str(obs.device))
        return super().forward(obs)


def run(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_device = any(isinstance(tensor, OnDevice) for tensor in tensors)
    if on_device and operation.overloadpacket is not aten.copy_:
        if operation.overloadpacket in INDEXING:  # indices may stay on the CPU
            tensors = [args[0], *args[2:3]]
        written = tensors[:1] if operation._schema.is_mutable else []
        strays = [t for t in tensors if not isinstance(t, OnDevice) and t.dim() > 0]
        if strays or not all(isinstance(tensor, OnDevice) for tensor in written):
            raise RuntimeError(f"{operation} got tensors on both {DEVICE} and the CPU")
    asked = kwargs.get("device")
    if not on_device and (asked is None or asked.type != DEVICE.type):
        return operation(*args, **kwargs)

    count_traffic(operation.overloadpacket, args, kwargs)
    plain_args, plain_kwargs = tree_map(lambda x: getattr(x, "values_on_cpu", x), (args, kwargs))
    result = operation(*plain_args, **plain_kwargs | ({"device": CPU} if asked else {}))
    if operation._schema.is_mutable:
        return None if result is None else args[0]
    if asked == CPU:
        return result
    return tree_map(lambda x: OnDevice(x) if isinstance(x, torch.Tensor) else x, result)


def count_traffic(operation, args, kwargs):
    if operation in (aten._to_copy, aten.copy_):
        copies = operation is aten.copy_
        source, target = (args[1], args[0].device) if copies else (args[0], kwargs.get("device"))
        if target is not None and target.type != source.device.type:
            TRAFFIC["sent"] += target != CPU
            TRAFFIC["waits"] += target == CPU or not kwargs.get("non_blocking", any(args[2:]))
    elif operation in INDEXING:
        indices = [index for index in args[1] if index is not None]
        TRAFFIC["waits"] += sum(i.device == CPU or i.dtype == torch.bool for i in indices)
    elif operation in NEED_THE_NUMBERS:
        TRAFFIC["waits"] += 1


# Off the CPU, torch's recurrent layers call two fused cells that have no CPU kernel.


def lstm_cell(input_gates, hidden_gates, c, input_bias, hidden_bias):
    keep, forget, new, show = (input_gates + hidden_gates + input_bias + hidden_bias).chunk(4, 1)
    c = forget.sigmoid() * c + keep.sigmoid() * new.tanh()
    return show.sigmoid() * c.tanh(), c, c


def gru_cell(input_gates, hidden_gates, h, input_bias, hidden_bias):
    x, y = (input_gates + input_bias).chunk(3, 1), (hidden_gates + hidden_bias).chunk(3, 1)
    reset, update = (x[0] + y[0]).sigmoid(), (x[1] + y[1]).sigmoid()
    return (1 - update) * (x[2] + reset * y[2]).tanh() + update * h, h


KERNELS = torch.library.Library("aten", "IMPL")
KERNELS.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
KERNELS.impl("_thnn_fused_gru_cell", gru_cell, "AutogradPrivateUse1")
