"""lm-eval's own task definitions, unmodified, on model-written rows."""

from pathlib import Path

import datasets
import lm_eval
import numpy as np
import pytest
import stock_rows
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager
from stock_rows import QUIZ, calibration_of, independent

from lm_eval_kecal import choices

FOLDERS = "arc hellaswag mmlu/default piqa super_glue/boolq truthfulqa winogrande"
MAKERS = {
    "allenai/ai2_arc": stock_rows.arc,
    "Rowan/hellaswag": stock_rows.hellaswag,
    "allenai/winogrande": stock_rows.winogrande,
    "truthfulqa/truthful_qa": stock_rows.truthfulqa,
    "aps/super_glue": stock_rows.boolq,
    "baber/piqa": stock_rows.piqa,
}
PLAIN, BOTH = [""], ["", "_norm"]


class Recording(LM):
    """Scores depend on the whole request, and are kept for the independent computation."""

    tokenizer_name = "none"
    generate_until = loglikelihood_rolling = None

    def __init__(self):
        super().__init__()
        self.scores = {}

    def loglikelihood(self, requests):
        for request in requests:
            seed = list("".join(request.args).encode())
            self.scores[request.args] = -np.random.default_rng(seed).exponential(4)
        return [(self.scores[request.args], False) for request in requests]

    def apply_chat_template(self, chat_history, add_generation_prompt=True):
        return "".join(f"<{turn['role']}>{turn['content']}" for turn in chat_history) + "<bot>"

    def expected(self, questions, suffixes, closing="", delimiter=" "):
        def score(ending, choice):
            (only,) = (
                value
                for (context, continuation), value in self.scores.items()
                if continuation == delimiter + choice and context.endswith(ending + closing)
            )
            return only

        scores = [[score(*request) for request in one.requests] for one in questions]
        return pytest.approx(independent(questions, scores, suffixes), abs=1e-9)


def made(path, name=None):
    if path == "cais/mmlu":
        # Subjects of unequal sizes, so that pooling differs from averaging.
        return [stock_rows.mmlu(index, name) for index in range(2 + len(name) % 5)]
    return [MAKERS[path](index) for index in range(len(QUIZ))]


def questions_of(path, name=None):
    return [question for _, question in made(path, name)]


@pytest.fixture(scope="module")
def stock_manager():
    folders = [Path(lm_eval.__file__).parent / "tasks" / name for name in FOLDERS.split()]
    return TaskManager(include_path=folders, include_defaults=False)


@pytest.fixture
def lm():
    return Recording()


@pytest.fixture
def run(lm, stock_manager, monkeypatch):
    def load_dataset(path, name):
        rows = datasets.Dataset.from_list([row for row, _ in made(path, name)])
        return dict.fromkeys(("train", "dev", "validation", "test"), rows)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)

    def evaluate(*tasks, **options):
        options |= {"task_manager": stock_manager, "metadata": {"calibration": True}}
        return lm_eval.simple_evaluate(lm, tasks=list(tasks), **options)

    return evaluate


@pytest.mark.parametrize(
    ("task", "path", "suffixes"),
    [
        ("arc_easy", "allenai/ai2_arc", BOTH),
        ("arc_challenge", "allenai/ai2_arc", BOTH),
        ("hellaswag", "Rowan/hellaswag", BOTH),
        ("piqa", "baber/piqa", BOTH),
        ("boolq", "aps/super_glue", PLAIN),
        ("winogrande", "allenai/winogrande", PLAIN),
        ("truthfulqa_mc1", "truthfulqa/truthful_qa", PLAIN),
    ],
)
def test_a_stock_task_gets_the_independent_figures(run, lm, task, path, suffixes):
    row = run(task)["results"][task]
    assert calibration_of(row) == lm.expected(questions_of(path), suffixes)
    assert all(row[key.replace(",", "_stderr,")] > 0 for key in calibration_of(row))


def test_truthfulqa_mc2_is_left_out_with_one_line(run, caplog):
    results = run("truthfulqa_mc1", "truthfulqa_mc2")["results"]
    assert calibration_of(results["truthfulqa_mc1"])
    assert not calibration_of(results["truthfulqa_mc2"])
    assert 0 < results["truthfulqa_mc2"]["acc,none"] < 1
    assert caplog.messages.count(f"No calibration for truthfulqa_mc2: {choices.OWN_SCORING}.") == 1


def test_mmlu_pools_its_subjects_at_both_levels(run, lm, stock_manager):
    results = run("mmlu", bootstrap_iters=0)["results"]
    everything = []
    for area in ("mmlu_stem", "mmlu_other", "mmlu_social_sciences", "mmlu_humanities"):
        questions = []
        for task in stock_manager.task_index[f"{area}_tasks"].tags:
            own = questions_of("cais/mmlu", task.removeprefix("mmlu_"))
            assert calibration_of(results[task]) == lm.expected(own, PLAIN)
            questions += own
        assert calibration_of(results[area]) == lm.expected(questions, PLAIN)
        everything += questions
    assert len(results) == 57 + 4 + 1
    assert calibration_of(results["mmlu"]) == lm.expected(everything, PLAIN)


@pytest.mark.parametrize(
    ("task", "path", "suffixes", "mark"),
    [
        ("arc_easy", "allenai/ai2_arc", BOTH, "Answer:"),
        ("winogrande", "allenai/winogrande", PLAIN, "Ann said"),
    ],
)
def test_with_few_shot_examples(run, lm, task, path, suffixes, mark):
    row = run(task, num_fewshot=2)["results"][task]
    assert {context.count(mark) for context, _ in lm.scores} == {3}
    assert calibration_of(row) == lm.expected(questions_of(path), suffixes)


def test_with_a_chat_template_which_drops_the_delimiter(run, lm):
    row = run("piqa", apply_chat_template=True)["results"]["piqa"]
    questions = questions_of("baber/piqa")
    assert calibration_of(row) == lm.expected(questions, BOTH, closing="<bot>", delimiter="")
