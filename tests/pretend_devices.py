"""Two devices that compute on the CPU, and refuse to be mixed as two GPUs would.

Importing this changes torch for good, so test_bases.py runs it as a program.
"""

import sys
from contextlib import nullcontext
from itertools import chain
from unittest.mock import patch

import pytest
import tiny
import torch
from accelerate.hooks import attach_align_device_hook_on_blocks
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from lm_eval_kecal.architectures import Parts
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.experiment import Experiment, Question
from lm_eval_kecal.likelihoods import Continuation

_setup_privateuseone_for_python_backend("pretend")
FIRST, SECOND = (torch.device("pretend", index) for index in (0, 1))
CPU, aten, tensor = torch.device("cpu"), torch.ops.aten, torch.tensor
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
SETTINGS = {
    "rome": {"steps": 2},
    "memit": {"steps": 2, "layer": 2},
    "mend": tiny.MEND,
    "calinet": tiny.CALINET,
    "ft": tiny.FT,
}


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
        return self.held.tolist()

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
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    device = kwargs.get("device")
    if not any(isinstance(x, Placed) for x in tensors) and device not in (FIRST, SECOND):
        return op(*args, **kwargs)
    # CUDA lets copies cross, and takes indices and scalars from the CPU.
    if op.overloadpacket is aten.copy_:
        tensors = tensors[:1]
    elif op.overloadpacket in INDEXING:
        tensors = [x for x in tensors if x.device != CPU or all(x is not i for i in args[1])]
    devices = {x.device for x in tensors if x.ndim or x.device != CPU}
    if len(devices) > 1:
        raise RuntimeError(f"{op} mixes {devices}")
    plain, options = tree_map_only(Placed, lambda x: x.held, (args, kwargs))
    result = op(*plain, **options | ({"device": CPU} if device else {}))
    device = device or next(iter(devices), CPU)
    if device == CPU:
        return result
    placed = tree_map_only(torch.Tensor, lambda x: Placed(x, device), result)
    return return_and_correct_aliasing(op, args, kwargs, placed)


def sharded(model, blocks_on_first):
    """With accelerate's hooks, as `device_map` leaves it. A tied head stays with the embedding."""
    parts, places, made = Parts(model), {}, {}
    later = {*parts.blocks[blocks_on_first:], *parts.closing}
    if parts.head.weight is not model.get_input_embeddings().weight:
        later.add(parts.head)
    for name, module in model.named_modules():
        own = [*chain(module._parameters.items(), module._buffers.items())]
        if (own or module in parts.blocks) and not name.startswith((*(f"{p}." for p in places),)):
            places[name] = SECOND if module in later else FIRST
    for name, device in places.items():
        for module in model.get_submodule(name).modules():
            for table, kind in (
                (module._parameters, torch.nn.Parameter),
                (module._buffers, lambda x: x),
            ):
                for key, x in table.items():
                    if x is not None:
                        table[key] = made.setdefault(x, kind(Placed(x.data, device)))
    with patch("accelerate.hooks.set_module_tensor_to_device"):
        attach_align_device_hook_on_blocks(model, places, offload=dict.fromkeys(places, False))
    return model


def scores(model, name, mode):
    with tiny.decoder(model) as decoder:
        experiment = Experiment(make_editor(name, decoder.architecture, SETTINGS[name]), tiny.DEMO)
        experiment.mode, experiment.edit_count = mode, 2
        questions = [
            Question(tiny.DEMO, fact, fact.prompt, f" {fact.target_new}", True, decoding=decoding)
            for fact, decoding in zip(tiny.DEMO.facts, ("length", "free"), strict=False)
        ]
        found = [answer.score.loglikelihood for answer in experiment.answer(decoder, questions)]
        if not decoder.architecture.fills_blanks:
            found.append(experiment.likelihoods(decoder, [Continuation((5, 6, 7), 2)], False)[0][0])
        return found


def check(kind, blocks_on_first, name, mode):
    with (
        Devices(),
        torch.autograd.set_multithreading_enabled(False),
        patch("torch.autocast", lambda *_, **__: nullcontext()),
        patch("torch.tensor", lambda x, device=CPU, **rest: tensor(x, **rest).to(device)),
        patch(
            "lm_eval_kecal.tensor_files.save_file",
            lambda tensors, *rest: save_file({k: x.cpu() for k, x in tensors.items()}, *rest),
        ),
    ):
        found = scores(sharded(tiny.model(kind), int(blocks_on_first)), name, mode)
    assert found == pytest.approx(scores(tiny.model(kind), name, mode), rel=1e-3)


if __name__ == "__main__":
    for case in sys.argv[1:]:
        check(*case.split(","))
