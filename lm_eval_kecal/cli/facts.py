"""kecal facts"""

import json
from typing import Annotated, Any

import typer

from lm_eval_kecal.facts import Fact, load_facts
from lm_eval_kecal.facts.contradictions import warn_of_contradictions


def facts(
    file: Annotated[
        str, typer.Argument(help="JSON, JSON Lines, CSV, TSV or xlsx, or any other `facts=`.")
    ],
) -> None:
    """Print the facts of a file as a run reads them, one JSON object a line."""
    read = load_facts(file).facts
    encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
    # As bytes, so that it is UTF-8 in any locale.
    typer.echo("\n".join(encode(_shown(fact)) for fact in read).encode())
    warn_of_contradictions(read)
    if unread := [f"{fact}: {fault}" for fact in read for _, fault in fact.unread]:
        typer.echo(
            f"Probes that cannot be read, and stop a task that asks them: {len(unread)}, "
            f"such as those of {unread[0]}",
            err=True,
        )


def _shown(fact: Fact) -> dict[str, Any]:
    always = ("subject", "prompt", "target_new", "ground_truth", "paraphrases")
    shown = {name: getattr(fact, name) for name in always}
    # The old answer's own names come first. The others are printed with their probes.
    if fact.synonyms and (names := fact.synonyms[0])[1:] and names[0] == fact.ground_truth:
        shown["ground_truth"] = names
    if fact.train_paraphrases:
        shown["train_paraphrases"] = fact.train_paraphrases
    for probe in fact.probes:
        own = shown.setdefault(probe.group, {}).setdefault(probe.kind, [])
        own.append({"prompt": probe.prompt, "ground_truth": probe.answers})
    return shown
