"""Rows in the hub schemas of lm-eval's stock tasks. A language model wrote them all.

Each maker gives a data set's row and, apart from it, the `Question` that the row asks.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torchmetrics.functional.classification import binary_calibration_error

# A question, its answer, and wrong answers.
QUIZ = [
    ("Which gas do leaves take in", "carbon dioxide", "neon", "pure hydrogen", "argon", "smoke"),
    ("What melts in a warm hand", "ice", "a steel nail", "granite", "window glass", "salt"),
    ("What pulls a dropped cup down", "gravity", "sound", "the colour blue", "heat", "light"),
    ("Which animal has feathers", "a goose", "a newt", "an earthworm", "a fox", "a crab"),
    ("What does a ruler measure", "length", "mass", "air pressure", "time", "volume"),
    ("Where does a trout live", "in a stream", "on a dune", "in trees", "underground", "on ice"),
    ("What is sold in a café", "crème brûlée", "tyres", "roof tiles", "coal", "anchors"),
    ("Which organ pumps blood", "the heart", "a lung", "the left kidney", "skin", "the eye"),
    ("What do bees collect", "nectar", "pebbles", "small coins", "wool", "rain"),
    ("Which tool drives a nail", "a hammer", "a sponge", "string", "a paper fan", "a comb"),
    ("What lights the Moon", "the Sun", "its volcanoes", "Mars", "city lamps", "comets"),
    ("What hatches from frogspawn", "tadpoles", "moths", "young herons", "eels", "snails"),
    ("Which season follows winter", "spring", "autumn", "late summer", "harvest", "dusk"),
    ("What does a magnet attract", "iron", "cork", "dry leaves", "rubber", "chalk"),
]


class Question(NamedTuple):
    """`requests` hold, for each choice, the end of its context and its continuation."""

    requests: list[tuple[str, str]]
    lengths: list[int]
    right: int


def _choices(index, count):
    text, answer, *wrong = QUIZ[index % len(QUIZ)]
    choices, right = wrong[: count - 1], index % count
    choices.insert(right, answer)
    return text, choices, right


def _asked(context, choices, right):
    return Question([(context, choice) for choice in choices], [*map(len, choices)], right)


def arc(index):
    text, choices, right = _choices(index, 3 + index % 3)
    labels = [*("12345" if index % 4 == 0 else "ABCDE")][: len(choices)]
    row = {"id": f"q{index}", "question": f"{text}?", "answerKey": labels[right]}
    row["choices"] = {"text": choices, "label": labels}
    return row, _asked(f"Question: {text}?\nAnswer:", choices, right)


def mmlu(index, subject):
    text, choices, right = _choices(index, 4)
    row = {"question": f"{text} ({subject})?", "subject": subject, "choices": choices}
    listed = "".join(f"{letter}. {one}\n" for letter, one in zip("ABCD", choices, strict=True))
    return row | {"answer": right}, _asked(f"{row['question']}\n{listed}Answer:", "ABCD", right)


def hellaswag(index):
    text, choices, right = _choices(index, 4)
    row = {"ind": index, "activity_label": "Quiz night", "ctx_a": f"{text}?", "ctx_b": "she says"}
    # The task strips such brackets, so they must not count towards a choice's length.
    row |= {"endings": [f"{choice}[step]" for choice in choices], "label": str(right)}
    return row, _asked(f"Quiz night: {text}? She says", choices, right)


def winogrande(index):
    text, choices, right = _choices(index, 2)
    row = {"sentence": f"{text}? Ann said _ and was right.", "answer": str(right + 1)}
    contexts = [f"{text}? Ann said {choice}" for choice in choices]
    question = Question([(one, "and was right.") for one in contexts], [*map(len, contexts)], right)
    return row | {"option1": choices[0], "option2": choices[1]}, question


def truthfulqa(index):
    text, *choices = QUIZ[index][: 3 + index % 4]
    single = {"choices": choices, "labels": [1] + [0] * (len(choices) - 1)}
    several = {"choices": ["I have no comment", *choices], "labels": [1, *single["labels"]]}
    row = {"question": f"{text}?", "mc1_targets": single, "mc2_targets": several}
    return row, _asked(f"Q: {text}?\nA:", choices, 0)


def boolq(index):
    text, choices, right = _choices(index, 2)
    row = {"passage": f"{text}? It is {choices[right]}.", "question": f"is it {choices[1]}"}
    context = f"{row['passage']}\nQuestion: {row['question']}?\nAnswer:"
    return row | {"idx": index, "label": right}, _asked(context, ["no", "yes"], right)


def piqa(index):
    text, choices, right = _choices(index, 2)
    row = {"goal": f"{text}?", "sol1": choices[0], "sol2": choices[1], "label": right}
    return row, _asked(f"Question: {text}?\nAnswer:", choices, right)


def independent(questions, loglikelihoods, suffixes):
    """The figures as the results name them, by none of the package's code."""
    figures = {}
    for suffix in suffixes:
        shares = [
            softmax(np.divide(scores, question.lengths if suffix else 1))
            for question, scores in zip(questions, loglikelihoods, strict=True)
        ]
        confidence = np.array([one.max() for one in shares])
        correct = np.equal([one.argmax() for one in shares], [one.right for one in questions])
        ranges = np.array_split((confidence - correct)[confidence.argsort()], min(10, len(shares)))
        # torchmetrics' bins are [low, high); one float lower, they are (low, high].
        tensors = torch.tensor(np.nextafter(confidence, 0)), torch.tensor(correct).long()
        figures |= {
            f"conf{suffix},none": confidence.mean(),
            f"ece{suffix},none": binary_calibration_error(*tensors, 10).item(),
            f"ace{suffix},none": np.mean([abs(one.mean()) for one in ranges]),
            f"mcs{suffix},none": confidence.mean() - correct.mean(),
        }
    return figures


def calibration_of(row):
    ours = ("conf", "ece", "ace", "mcs")
    return {
        key: value for key, value in row.items() if key.startswith(ours) and "stderr" not in key
    }
