"""The package's plain references, and those of single methods as their papers have them."""

import copy

import torch

from lm_eval_kecal.testing.plain import *  # noqa: F403
from lm_eval_kecal.testing.plain import split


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
