"""kecal train"""

from pathlib import Path
from typing import Annotated, Any

import typer

from lm_eval_kecal.cli.models import Device, ModelArgs, load
from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.facts.sources import DEFAULT

# With the model arguments that each has unless told otherwise.
TRAINED: dict[str, dict[str, Any]] = {
    "mend": {"facts": DEFAULT},
    "instructedit": {"facts": DEFAULT},
    "serac": {"facts": DEFAULT},
    "calinet": {"mode": "batch"},
}


def train(
    editor: Annotated[str, typer.Argument(help=f"The editor to train: {', '.join(TRAINED)}.")],
    model_args: ModelArgs = None,
    device: Device = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new file to store it in.")
    ] = None,
) -> None:
    """Train an editor ahead of time and store it. MEND and InstructEdit resume if stopped."""
    name = editor.lower()
    if name not in TRAINED:
        raise unknown("editor that needs training", editor, TRAINED)
    if output is not None and output.exists():
        raise InputError(f"{output} exists. Give -o a new name.")
    if output is None and name == "calinet":
        raise InputError("Give -o a file for CaliNet's slots, such as -o slots.safetensors.")

    from lm_eval_kecal.harness.runs import parse_model_args

    arguments = {"editor": name} | TRAINED[name] | parse_model_args(model_args or [])
    if str(arguments["editor"]).lower() != name or "editor.path" in arguments:
        raise InputError(f"Take editor= and editor.path= out of --model_args: this trains {name}.")
    if name == "calinet" and (arguments.get("facts") is None or arguments["mode"] != "batch"):
        raise InputError(
            "CaliNet's file holds one batch of facts. Give --model_args facts=, perhaps with "
            "edits=N for the first N, and no mode=."
        )
    lm = load(arguments, device)
    with lm.decoder() as decoder:
        path, summary = lm.experiment.store(decoder, output)
    typer.echo(summary, err=True)
    typer.echo(path)
