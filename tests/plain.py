"""The slow and obvious way, with stock transformers: what the tests hold the product to."""

import copy

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D


def merged(model, edit):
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


def add_slots(model, name, slots):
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
        entering = []
        mlp.fc1.register_forward_pre_hook(lambda _, x: entering.append(x[0]))
        mlp.fc2.register_forward_hook(lambda _, x, y: y + small(entering.pop()))
    else:
        mlp.register_forward_hook(lambda _, x, y: y + small(x[0]))


@torch.no_grad()
def next_log_probs(model, tokens):
    """For T5, the encoder's tokens come first, as one tuple."""
    inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": tokens[0], "decoder_input_ids": [0, *tokens[1:]]}
    tensors = {name: torch.tensor([own], device=model.device) for name, own in inputs.items()}
    return model(**tensors).logits[0].float().log_softmax(-1)


def split(tokenizer, context, answer, after="."):
    if "<extra_id_0>" in tokenizer.all_special_tokens:
        source = tuple(tokenizer.encode(f"{context} <extra_id_0>{after}"))
        blank = tokenizer.convert_tokens_to_ids("<extra_id_0>")
        return [source, blank], tokenizer.encode(answer.strip())[:-1]
    start = len(tokenizer.encode(context))
    tokens = tokenizer.encode(context + answer)
    return tokens[:start], tokens[start:]


def answer_log_probs(model, tokenizer, *texts):
    context, answer = split(tokenizer, *texts)
    log_probs = next_log_probs(model, context + answer[:-1])[len(context) - 1 :]
    return [log_probs[index, token].item() for index, token in enumerate(answer)]


def loglikelihood(model, tokenizer, context, answer):
    return sum(answer_log_probs(model, tokenizer, context, answer))


def greedy(model, tokens, length):
    """The greedy continuation and its log-probabilities, one whole forward pass a token."""
    said, log_probs = [], []
    for _ in range(length):
        best = next_log_probs(model, tokens + said)[-1].max(-1)
        said.append(best.indices.item())
        log_probs.append(best.values.item())
    return said, log_probs


def rome(model, tokenizer, fact, settings, module_name):
    """ROME's (key, value) factors as published, with torch's Adam and whole prompts."""
    module = model.get_submodule(module_name)
    answer = split(tokenizer, fact.prompt, f" {fact.target_new}")[1]
    up_to_subject = fact.prompt[: fact.prompt.index(fact.subject)] + fact.subject

    def run(text, subject_text, delta, extra=()):
        position, seen = len(tokenizer.encode(subject_text)) - 1, {}

        def add(_, inputs, output):
            flat = output.flatten(0, -2)
            seen.update(key=inputs[0].flatten(0, -2)[position], value=flat[position])
            marker = torch.zeros(len(flat), 1)
            marker[position] = 1
            return (flat + marker * delta).view(output.shape)

        with module.register_forward_hook(add):
            logits = model(torch.tensor([[*tokenizer.encode(text), *extra]])).logits[0]
        return logits.log_softmax(-1), position, seen["key"].detach(), seen["value"].detach()

    delta = torch.zeros(model.config.hidden_size, requires_grad=True)
    optimiser = torch.optim.Adam([delta], lr=settings.lr)
    essence = None
    for _ in range(settings.steps - 1):
        runs = [
            run(t.format(fact.prompt), t.format(up_to_subject), delta, answer[:-1])
            for t in settings.context_templates
        ]
        norm = runs[0][3].norm()
        log_probs, position, *_ = run(f"{fact.subject} is a", fact.subject, delta)
        now = log_probs[position]
        essence = now.detach() if essence is None else essence
        nll = [
            torch.nn.functional.nll_loss(r[0][-len(answer) :], torch.tensor(answer)) for r in runs
        ]
        loss = torch.stack(nll).mean() + settings.decay * delta.norm() / norm**2
        loss = loss + settings.kl_weight * (now.exp() * (now - essence)).sum()
        if loss < settings.stop_loss:
            break
        (delta.grad,) = torch.autograd.grad(loss, delta)
        optimiser.step()
        delta.data *= min(1, settings.clip * norm / delta.data.norm())
    mean_key = torch.stack([r[2] for r in runs]).mean(0)
    divisor = runs[0][2] if settings.variant == "easyedit" else mean_key
    return mean_key / (mean_key @ divisor), delta.detach()


def mend_factors(model, tokenizer, fact, modules):
    """Each module's inputs and output gradients, without the tokens whose gradient is zero."""
    model, seen = copy.deepcopy(model), {}
    for name in modules:
        model.get_submodule(name).register_forward_hook(
            lambda _, x, y, name=name: seen.update({name: (x[0], y)})
        )
    context, answer = split(tokenizer, fact.prompt, f" {fact.target_new}")
    tokens = torch.tensor([context + answer])
    labels = torch.tensor([[-100] * len(context) + answer])
    loss = model(tokens, labels=labels).loss * len(answer)
    gradients = torch.autograd.grad(loss, [seen[name][1] for name in modules])
    factors = {}
    for name, gradient in zip(modules, gradients, strict=True):
        inputs, gradient = seen[name][0].detach().flatten(0, -2), gradient.flatten(0, -2)
        factors[name] = inputs[gradient.any(1)], gradient[gradient.any(1)]
    return factors


def mend_updates(state, factors):
    """The paper's equations on a stored editor's tensors, one token at a time."""
    updates, counts = {}, {}
    for name, (inputs, gradients) in factors.items():
        shape = f"{inputs.shape[1]}x{gradients.shape[1]}"
        own = {key.partition(".")[2]: x for key, x in state.items() if key.startswith(shape)}
        index = counts[shape] = counts.get(shape, -1) + 1
        updates[name] = 0
        for z in torch.cat([inputs, gradients], 1):
            z = (z - own["mean"][index]) / own["deviation"][index]
            for layer in ("hidden", "output"):
                u, v, bias, scale, shift = (
                    own[f"{layer}.{part}"] for part in ("u", "v", "bias", "scale", "shift")
                )
                z = z + torch.relu(scale[index] * (u @ (v @ z) + bias) + shift[index])
            rate = own["first_rate"][index] * own[f"gains.{index}"]
            updates[name] -= rate * torch.outer(z[: inputs.shape[1]], z[inputs.shape[1] :])
    return updates
