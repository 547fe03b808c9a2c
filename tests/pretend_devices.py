"""Two devices that compute on the CPU, refuse what GPUs would, and count what is read back.

Importing this changes torch for good, so only the program device_runs.py does.
"""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import safetensors.torch
import torch
from accelerate.hooks import attach_align_device_hook_on_blocks
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from lm_eval_kecal.architectures import Parts
from lm_eval_kecal.fingerprint import exact_digest

_setup_privateuseone_for_python_backend("pretend")
FIRST, SECOND = (torch.device("pretend", index) for index in (0, 1))
CPU, tensor = torch.device("cpu"), torch.tensor
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Besides pointwise operations, these take a scalar from the CPU.
FILLING = INDEXING | {"fill_", "masked_fill", "masked_fill_"}
PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "mv", "addmv", "dot"}
FACTORISING = ("linalg_", "_linalg_", "cholesky", "triangular_solve", "geqrf", "_cdist")
# The host waits for these: for a value, for the size of the result, or for an error code.
WAITING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"),
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"),
    *("_linalg_check_errors", "cholesky_inverse", "_linalg_eigh", "_linalg_svd"),
}
# By the package's file and function that asked.
read_backs = Counter()


class Placed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device):
        layout = held.shape, held.stride(), held.storage_offset()
        own = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=device)
        own.held = held
        return own

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return computed(op, args, kwargs or {})

    # These make or read tensors without dispatching.
    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError(f"numpy cannot read a tensor on {self.device}")

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def new_tensor(self, values):
        return tensor(values, dtype=self.dtype).to(self.device)

    def __getitem__(self, index):
        return super().__getitem__(without_lists(index))

    def __setitem__(self, index, value):
        super().__setitem__(without_lists(index), torch.as_tensor(value))


def without_lists(index):
    if type(index) is tuple:
        return tuple(map(without_lists, index))
    return tensor(index, dtype=torch.long) if isinstance(index, list | range) else index


class Devices(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return computed(op, args, kwargs or {})


def computed(op, args, kwargs):
    tensors, target = [], kwargs.get("device")
    plain = mapped(lambda x: tensors.append(x) or getattr(x, "held", x), (*args, *kwargs.values()))
    if not any(type(x) is Placed for x in tensors) and target not in (FIRST, SECOND):
        return op(*args, **kwargs)
    name = op.overloadpacket.__name__
    device = target or only_device(op, name, args, tensors)
    refuse_what_cuda_lacks(name, tensors, kwargs)
    if device == CPU or waits(name, args, kwargs):
        read_backs[caller()] += 1
    options = dict(zip(kwargs, plain[len(args) :], strict=True))
    result = op(*plain[: len(args)], **options | ({"device": CPU} if target else {}))
    if device == CPU:
        return result
    placed = mapped(lambda x: Placed(x, device), result)
    return return_and_correct_aliasing(op, args, kwargs, placed) if writes(op) else placed


def mapped(change, value):
    """As torch's tree_map, which would be most of a run's time."""
    if isinstance(value, list | tuple):
        return type(value)([mapped(change, own) for own in value])
    return change(value) if isinstance(value, torch.Tensor) else value


@cache
def writes(op):
    return op._schema.is_mutable


def only_device(op, name, args, tensors):
    """CUDA lets copies cross, and takes indices and some scalars from the CPU."""
    if name == "copy_":
        return args[0].device
    if name in INDEXING:
        tensors = [x for x in tensors if type(x) is Placed or all(x is not i for i in args[1])]
    devices = {x.device for x in tensors}
    if len(devices) > 1 and (name in FILLING or torch.Tag.pointwise in op.tags):
        devices = {x.device for x in tensors if x.ndim or type(x) is Placed}
        devices |= {args[0].device} if writes(op) else set()
    if len(devices) > 1:
        raise RuntimeError(f"{op} mixes {devices}")
    return devices.pop()


def refuse_what_cuda_lacks(name, tensors, kwargs):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{name} draws on a device from the CPU's generator")
    if name in PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f"CUDA has no {name} of integers")
    factorises = name.startswith(FACTORISING) and name != "linalg_vector_norm"
    if factorises and tensors[0].dtype in (torch.float16, torch.bfloat16):
        raise RuntimeError(f"CUDA has no {name} in half precision")


def waits(name, args, kwargs):
    if name in INDEXING:
        return any(type(index) is Placed and index.dtype == torch.bool for index in args[1])
    return name in WAITING or (name == "repeat_interleave" and "output_size" not in kwargs)


def caller():
    frame = sys._getframe()
    while frame:
        path = Path(frame.f_code.co_filename)
        if "lm_eval_kecal" in path.parts and path.stem != "read_back":
            return f"{path.parent.name}/{path.stem}.{frame.f_code.co_name}"
        frame = frame.f_back
    return "elsewhere"


@contextmanager
def pretending():
    def save_file(tensors, *rest, **options):
        # safetensors reads a tensor's memory, and these have none of their own.
        safetensors.torch.save_file({k: x.cpu() for k, x in tensors.items()}, *rest, **options)

    def made(values, device=None, **options):
        if device in (FIRST, SECOND):
            return tensor(values, **options).to(device)
        return tensor(values, **options | ({"device": device} if device else {}))

    with torch.device("meta"):
        tensor([])  # Has torch note its own constructors, before one of them is replaced.
    with (
        Devices(),
        torch.autograd.set_multithreading_enabled(False),
        patch("torch.autocast", lambda *_, **__: nullcontext()),
        patch("torch.tensor", made),
        # The cache takes any subclass of Tensor for a quantised weight.
        patch("lm_eval_kecal.edit_cache.keys._tensor", exact_digest),
        patch.dict("lm_eval_kecal.edit_cache.records.TABLES", weights=Placed),
        patch("lm_eval_kecal.tensor_files.save_file", save_file),
        patch("lm_eval_kecal.export.lora.save_file", save_file),
        patch("transformers.modeling_utils.safe_save_file", save_file),
    ):
        read_backs.clear()
        yield read_backs


def placed(model, blocks_on_first=None):
    """On one device, or split as `device_map` leaves it. A tied head stays with the embedding."""
    parts, places, made = Parts(model), {}, {}
    later = {*parts.blocks[blocks_on_first:], *parts.closing}
    if parts.head.weight is not model.get_input_embeddings().weight:
        later.add(parts.head)
    for name, module in model.named_modules():
        own = [*chain(module._parameters.items(), module._buffers.items())]
        if (own or module in parts.blocks) and not name.startswith((*(f"{p}." for p in places),)):
            places[name] = SECOND if blocks_on_first and module in later else FIRST
    for name, device in places.items():
        for module in model.get_submodule(name).modules():
            for table, kind in (
                (module._parameters, torch.nn.Parameter),
                (module._buffers, lambda x: x),
            ):
                for key, x in table.items():
                    if x is not None:
                        table[key] = made.setdefault(x, kind(Placed(x.data, device)))
    if blocks_on_first:
        with patch("accelerate.hooks.set_module_tensor_to_device"):
            attach_align_device_hook_on_blocks(model, places, offload=dict.fromkeys(places, False))
    return model
