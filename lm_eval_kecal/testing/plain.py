"""The slow and obvious way, with stock transformers: what the tests hold the product to."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lm_eval_kecal.edit import Edit, Slots


def answering(edit: Edit, query: str) -> Edit:
    return edit.router([query])[0] if edit.router else edit


def merged(model: Any, edit: Edit) -> Any:
    assert not edit.router, "Merge the edit that `answering` gives."
    model = copy.deepcopy(model)
    for name, delta in edit.deltas.items():
        module = model.get_submodule(name)
        change = (delta.values.T @ delta.keys).to(module.weight.device)
        module.weight.data += change.T if isinstance(module, Conv1D) else change
    for name, weight in edit.weights.items():
        model.get_parameter(name).data.copy_(weight)
    for name, slots in edit.slots.items():
        add_slots(model, name, slots)
    return model


def add_slots(model: Any, name: str, slots: Slots) -> None:
    """As the paper has them: a second, small MLP beside the model's."""
    count, width = slots.keys.shape
    small = nn.Sequential(nn.Linear(width, count), nn.ReLU(), nn.Linear(count, width, bias=False))
    small.load_state_dict(
        {"0.weight": slots.keys, "0.bias": slots.biases, "2.weight": slots.values.T}
    )
    mlp = model.get_submodule(name.rpartition(".")[0])
    small.to(slots.keys.device)
    if name.endswith("fc2") and hasattr(mlp, "self_attn"):
        # OPT's two matrices lie in the block itself.
        entering: list[Tensor] = []
        mlp.fc1.register_forward_pre_hook(lambda _, x: entering.append(x[0]))
        mlp.fc2.register_forward_hook(lambda _, x, y: y + small(entering.pop()))
    else:
        mlp.register_forward_hook(lambda _, x, y: y + small(x[0]))


@torch.no_grad()
def next_log_probs(model: Any, tokens: list[Any]) -> Tensor:
    """For T5, the encoder's tokens come first, as one tuple."""
    inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": tokens[0], "decoder_input_ids": [0, *tokens[1:]]}
    tensors = {name: torch.tensor([own], device=model.device) for name, own in inputs.items()}
    return model(**tensors).logits[0].float().log_softmax(-1)


def split(
    tokenizer: Any, context: str, answer: str, after: str = "."
) -> tuple[list[Any], list[int]]:
    if "<extra_id_0>" in tokenizer.all_special_tokens:
        source = tuple(tokenizer.encode(f"{context} <extra_id_0>{after}"))
        blank = tokenizer.convert_tokens_to_ids("<extra_id_0>")
        return [source, blank], tokenizer.encode(answer.strip())[:-1]
    start = len(tokenizer.encode(context))
    tokens = tokenizer.encode(context + answer)
    return tokens[:start], tokens[start:]


def answer_log_probs(model: Any, tokenizer: Any, *texts: str) -> list[float]:
    context, answer = split(tokenizer, *texts)
    log_probs = next_log_probs(model, context + answer[:-1])[len(context) - 1 :]
    return [log_probs[index, token].item() for index, token in enumerate(answer)]


def loglikelihood(model: Any, tokenizer: Any, context: str, answer: str) -> float:
    return sum(answer_log_probs(model, tokenizer, context, answer))


def greedy(model: Any, tokens: list[Any], length: int) -> tuple[list[int], list[float]]:
    """The greedy continuation and its log-probabilities, one whole forward pass a token."""
    said: list[int] = []
    log_probs = []
    for _ in range(length):
        best = next_log_probs(model, tokens + said)[-1].max(-1)
        said.append(int(best.indices))
        log_probs.append(best.values.item())
    return said, log_probs
