"""kecal train"""

import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.facts.sources import DEFAULT
from lm_eval_kecal.files import replacing


def train(
    editor: Annotated[str, typer.Argument(help="The editor to train: mend.")],
    model_args: Annotated[
        list[str] | None,
        typer.Option(
            "--model_args",
            "--model-args",
            "-a",
            help="As for lm_eval --model edited-hf, such as pretrained=gpt2,editor.rank=512.",
        ),
    ] = None,
    device: Annotated[str | None, typer.Option(help="The GPU if there is one.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new file to copy it to.")
    ] = None,
) -> None:
    """Train an editor ahead of time and store it. After an interruption, it resumes."""
    if editor.lower() != "mend":
        raise unknown("editor that needs training", editor, ["mend"])
    if output is not None and output.exists():
        raise InputError(f"{output} exists. Give -o a new name.")

    import torch

    from lm_eval_kecal.editors.mend import Mend
    from lm_eval_kecal.harness.model import EditedLM
    from lm_eval_kecal.harness.runs import parse_model_args

    arguments: dict[str, Any] = {"editor": "mend", "facts": DEFAULT, "device": device}
    arguments |= parse_model_args(model_args or [])
    if str(arguments["editor"]).lower() != "mend" or "editor.path" in arguments:
        raise InputError("Take editor= and editor.path= out of --model_args: this trains MEND.")
    if str(arguments["device"]).startswith("cuda") and not torch.cuda.is_available():
        raise InputError("torch finds no GPU. Leave --device out to train on the CPU.")
    try:
        lm = EditedLM(**arguments)
    except OSError as error:
        raise InputError(f"Cannot load the model. Check pretrained=. {error}") from None
    experiment = lm.experiment
    assert isinstance(experiment.editor, Mend) and experiment.facts is not None
    with lm.decoder() as decoder:
        trained = experiment.editor.trained(decoder, experiment.training(experiment.facts))
    if output is not None:
        with replacing(output) as partial:
            shutil.copyfile(trained.path, partial)
    figures = trained.header.figures
    typer.echo(
        f"After {figures['steps']} steps, on {figures['validation_facts']} validation facts: "
        f"acc {figures['validation_acc']:.3f}, locality KL {figures['validation_kl']:.4f}",
        err=True,
    )
    typer.echo(output or trained.path)
