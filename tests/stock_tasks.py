"""Small tasks without facts, as lm-eval's YAML files would define them."""

import datasets
import tiny

QUESTIONS = [
    {
        "question": fact.prompt,
        "choices": [fact.ground_truth, fact.target_new, "the", "the sea"][: 2 + index % 3],
        "label": index % 2,
    }
    for index, fact in enumerate(tiny.DEMO.facts[:24])
]


def listing(*names):
    return [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in names]


def task(rows=QUESTIONS, **changes):
    return {
        "task": "capitals",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    } | changes


def generation():
    options = {"max_gen_toks": 5, "until": ["never said"], "do_sample": False}
    return task(
        task="generation",
        output_type="generate_until",
        doc_to_choice=None,
        doc_to_target="question",
        generation_kwargs=options,
    )


def perplexity(text):
    return task(
        [{"text": text}],
        task="perplexity",
        output_type="loglikelihood_rolling",
        doc_to_choice=None,
        doc_to_text="",
        doc_to_target="text",
    )
