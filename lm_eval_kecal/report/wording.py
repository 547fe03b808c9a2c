"""The words that depend on what a report holds: facts or benchmarks, with edits or without."""

from lm_eval_kecal.report.content import MOST_FEATURED, Report
from lm_eval_kecal.report.text import counted
from lm_eval_kecal.results import TOP_CHOICE

DEFINITIONS = {
    "answer": "the probability of the model's whole greedy answer",
    "token_mean": "the geometric mean of the token probabilities of the model's greedy answer",
    "first_token": "the probability of the model's first token, which alone is judged",
    TOP_CHOICE[""]: "the top choice's softmax share among the choices' loglikelihoods",
    TOP_CHOICE["_norm"]: "that share once each loglikelihood is divided by its choice's length",
}


def title(report: Report) -> str:
    return "Calibration before and after editing" if report.has_editor else "Calibration"


def noun(report: Report) -> str:
    return "fact" if all(rows.task.has_facts for rows in report.tasks) else "question"


def summary(report: Report) -> str:
    used = {task.confidence for entry in report.entries for task in entry.run.tasks.values()}
    sentences = [
        f"{counted(len(report.entries), 'run')}. Brackets hold 95% intervals over {noun(report)}s.",
        *(
            f"Confidence '{name}' is {words}."
            for name, words in DEFINITIONS.items()
            if name in used
        ),
    ]
    if any(rows.task.has_probes for rows in report.tasks):
        sentences.append("A fact's probes count one by one, and are resampled together.")
    if len(report.featured) < len(report.tasks):
        sentences.append(
            "The tables hold every task. Figures and lists hold groups, and tasks outside any "
            f"group, up to {MOST_FEATURED}."
        )
    return " ".join(sentences)


def about_facts(report: Report, words: str) -> str:
    """A sentence that is true of fact tasks only."""
    kinds = {rows.task.has_facts for rows in report.tasks}
    if True not in kinds:
        return ""
    return f"On fact tasks, {words} " if False in kinds else f"{words[0].upper()}{words[1:]} "


def findings_lead(report: Report) -> str:
    triples = (
        " On triples, an edit teaches a true fact and replaces none, so their shifts are not "
        "those of counterfactual edits."
    )
    assessed = any(rows.task.assessment for rows in report.tasks)
    return "A claim is made only where its interval leaves out 0." + triples * assessed


def _scoring(report: Report) -> str:
    changed = "edited models are scored on the new answers, unedited ones on the old."
    facts = [rows.task for rows in report.tasks if rows.task.has_facts]
    kinds = {bool(task.assessment) for task in facts if not task.has_probes}
    probes = (
        "On portability and locality, edited and unedited models alike are scored on each "
        "probe's first answer. "
    ) * any(task.has_probes for task in facts)
    if True not in kinds:
        return about_facts(report, changed) * bool(kinds) + probes
    return probes + (
        "On triples, the first test template is asked, and the right answer is the same before "
        "and after editing. " + f"On other fact tasks, {changed} " * (False in kinds)
    )


def calibration_lead(report: Report) -> str:
    chance = (
        "Chance alone raises ECE: 'if calibrated' is what a perfectly calibrated model would get "
        "on average with the same confidences."
    )
    groups = (
        " A group pools its tasks' questions. Its acc alone is the harness's own, which may be a "
        "mean over its tasks."
    )
    return _scoring(report) + chance + groups * any(t.task.members for t in report.tasks)
