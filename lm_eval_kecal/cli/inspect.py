"""kecal inspect"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lm_eval_kecal.cli.models import Device, ModelArgs, load
from lm_eval_kecal.errors import InputError

if TYPE_CHECKING:
    from lm_eval_kecal.editors.calinet.inspection import Layer, Slot

# As in the paper's tables.
SLOT_TOKENS, LAYER_TOKENS = 30, 10


def inspect(
    file: Annotated[Path, typer.Argument(help="From `kecal train calinet -o FILE`.")],
    prompt: Annotated[
        list[str] | None,
        typer.Option(help="Show its top tokens layer by layer, with and without the slots."),
    ] = None,
    slot: Annotated[
        list[int] | None, typer.Option(help="Show this slot. With neither option, all are shown.")
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(min=1, help=f"Tokens to show: {SLOT_TOKENS} a slot, {LAYER_TOKENS} a layer."),
    ] = None,
    facts: Annotated[int, typer.Option(min=0, help="Facts to show for each slot.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    model_args: ModelArgs = None,
    device: Device = None,
) -> None:
    """Show what CaliNet's slots hold. It loads the model that the file names."""
    from lm_eval_kecal.editors.calinet import inspection, stored
    from lm_eval_kecal.harness.runs import parse_model_args

    header = stored.Header.read(stored.FORMAT, file)
    every = range(int(header.figures.get("slots", 0)))
    for index in slot or ():
        if index not in every:
            raise InputError(f"{file} has no slot {index}. Give --slot 0 to {len(every) - 1}.")
    prompts = [text.strip() for text in prompt or ()]
    if not all(prompts):
        raise InputError("A --prompt is empty. Give the words before the answer.")
    given = parse_model_args(model_args or [])
    lm = load({"pretrained": header.model} | given | {"editor": "none"}, device)
    with lm.decoder() as decoder:
        adapter = stored.Adapter.load(file, decoder)
        slots = []
        if chosen := slot or ([] if prompts else every):
            slots = inspection.describe_slots(decoder, adapter, chosen, top or SLOT_TOKENS, facts)
        layers = {
            text: inspection.describe_layers(decoder, adapter, text, top or LAYER_TOKENS)
            for text in prompts
        }
    if as_json:
        content = {"model": header.model, "layer": header.layer, "slots": slots, "prompts": layers}
        typer.echo(json.dumps(content, default=asdict, indent=1))
        return
    lines = [f"{len(every)} slots in layer {header.layer} of {header.model!r}"]
    for one in slots:
        lines += _slot_lines(one)
    for text, own in layers.items():
        lines += ["", repr(text), *(line for layer in own for line in _layer_lines(layer))]
    typer.echo("\n".join(lines))


def _slot_lines(slot: "Slot") -> list[str]:
    return [
        "",
        f"Slot {slot.slot}, fired by {slot.fired_by} of the facts",
        "  " + " ".join(map(repr, slot.tokens)),
        *(f"  {one.strength:.3f}  {one.prompt!r} -> {one.answer!r}" for one in slot.facts),
    ]


def _layer_lines(layer: "Layer") -> list[str]:
    rows = {"without": layer.without, "with": layer.with_slots}
    if layer.without == layer.with_slots:
        rows = {"both": layer.without}
    return [
        f"  layer {layer.layer:<3}{name:<8}" + "  ".join(f"{t!r} {p:.2f}" for t, p in tokens)
        for name, tokens in rows.items()
    ]
