"""For the commands that load a model."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from lm_eval_kecal.errors import InputError

if TYPE_CHECKING:
    from lm_eval_kecal.harness.model import EditedLM

ModelArgs = Annotated[
    list[str] | None,
    typer.Option(
        "--model_args",
        "--model-args",
        "-a",
        help="As for lm_eval --model edited-hf, such as pretrained=gpt2,dtype=float32.",
    ),
]
Device = Annotated[str | None, typer.Option(help="The GPU if there is one.")]


def load(arguments: dict[str, Any], device: str | None) -> "EditedLM":
    import torch

    from lm_eval_kecal.harness.model import EditedLM

    arguments = {"device": device} | arguments
    if str(arguments["device"]).startswith("cuda") and not torch.cuda.is_available():
        raise InputError("torch finds no GPU. Leave --device out to run on the CPU.")
    try:
        return EditedLM(**arguments)
    except OSError as error:
        raise InputError(f"Cannot load the model. Check pretrained=. {error}") from None
