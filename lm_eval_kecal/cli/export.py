"""kecal export"""

from pathlib import Path
from typing import Annotated

import typer

from lm_eval_kecal.cli.models import Device, ModelArgs, load
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.export.target import replacing_export


def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    model_args: ModelArgs = None,
    device: Device = None,
    lora: Annotated[
        bool,
        typer.Option("--lora", "--peft", help="Write a PEFT LoRA adapter, not a whole model."),
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier export in that folder.")
    ] = False,
) -> None:
    """Edit the facts of -a facts=FILE into a model, and write it for stock transformers."""
    from lm_eval_kecal.editors import editor_type
    from lm_eval_kecal.export import refusals
    from lm_eval_kecal.export.agreement import DisagreementError
    from lm_eval_kecal.export.writing import write_export
    from lm_eval_kecal.harness.arguments import Arguments
    from lm_eval_kecal.harness.patches import DEFAULT_PRETRAINED
    from lm_eval_kecal.harness.runs import parse_model_args

    arguments = {"pretrained": DEFAULT_PRETRAINED, "mode": "batch"}
    arguments |= parse_model_args(model_args or [])
    # `edited-hf` takes no edits= with mode=single.
    single = arguments["mode"] == "single"
    ours, stock = Arguments.split(arguments | {"mode": "batch"} if single else arguments)
    refusals.check_editor(editor_type(ours.editor), lora)
    if ours.facts is None:
        raise InputError("Nothing to edit. Give --model_args facts=, such as facts=demo,edits=5.")
    if single:
        refusals.check_single(ours.edit_count or len(ours.facts.facts))
        arguments.pop("edits", None)
    sources = [str(stock[key]) for key in ("pretrained", "tokenizer", "delta") if stock.get(key)]
    with replacing_export(output, overwrite, sources) as folder:
        refusals.check_base(stock, lora)
        lm = load(arguments, device)
        refusals.check_loaded(lm.model)
        # Its settings may decide what its edits hold.
        refusals.check_editor(lm.experiment.editor, lora)
        lm.experiment.edit_count = ours.edit_count
        base = {
            "name": str(stock["pretrained"]),
            "revision": lm.loaded_commit(),
            "subfolder": stock.get("subfolder"),
            "delta": stock.get("delta"),
        }
        try:
            summary = write_export(folder, lm.experiment, lm.decoder(), base, lora)
        except DisagreementError as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from None
    typer.echo(summary, err=True)
    typer.echo(output)
