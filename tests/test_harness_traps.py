"""The ways in which lm-eval would give an edited model wrong numbers without a word."""

import pytest
import stock_tasks
import tiny
from lm_eval import simple_evaluate
from lm_eval.caching import cache
from lm_eval.tasks import TaskManager

from lm_eval_kecal import ece
from lm_eval_kecal.editors.rome import Rome
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness.model import EditedLM
from lm_eval_kecal.harness.patches import TASK_FOLDER

ORIGINAL = "counterfact_original"
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content }}[end]\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


def loglikelihoods(results, index=0):
    return [sample["filtered_resps"][index][0] for sample in results["samples"][ORIGINAL]]


def stock_task(**changes):
    return stock_tasks.task(stock_tasks.QUESTIONS[:2], **changes)


def test_use_cache_serves_no_other_runs_scores(evaluate, tmp_path):
    database = str(tmp_path / "cache")
    evaluate({"editor.steps": 2}, use_cache=database)
    assert loglikelihoods(evaluate(use_cache=database)) == loglikelihoods(evaluate())


def test_cache_requests_serves_no_other_facts(evaluate, facts_file, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "PATH", str(tmp_path / "requests"))
    evaluate(tasks=[ORIGINAL], cache_requests=True)
    results = evaluate({"facts": facts_file({})}, tasks=[ORIGINAL], cache_requests=True)
    assert results["samples"][ORIGINAL][0]["arguments"] == [("The capital of Peru is", " Oslo")]


def test_facts_with_one_prompt_keep_their_own_edits(evaluate, facts_file):
    changes = [{"target_new": "the"}, {"target_new": "of"}, {"target_new": "the", "subject": "of"}]

    def run(*records):
        return loglikelihoods(evaluate({"facts": facts_file(*records)}, tasks=[ORIGINAL]))

    together = run(*changes)
    assert together == pytest.approx([run(change)[0] for change in changes], abs=1e-3)
    assert abs(together[0] - together[2]) > 1e-3


@pytest.mark.parametrize("editor", ["rome", "ike"])
def test_samples_choose_the_facts_and_keep_their_numbers(evaluate, editor):
    chosen = evaluate({"editor": editor}, tasks=[ORIGINAL], samples={ORIGINAL: [5, 2]})
    logged = [(s["doc_id"], s["doc"]["prompt"]) for s in chosen["samples"][ORIGINAL]]
    assert logged == [(index, tiny.DEMO.facts[index].prompt) for index in (2, 5)]
    first_six = loglikelihoods(evaluate({"editor": editor}, limit=6))
    assert loglikelihoods(chosen) == pytest.approx([first_six[2], first_six[5]], abs=1e-3)


def test_requests_padded_by_data_parallelism_are_answered_alike(tiny_folder, task_manager):
    lm = EditedLM(tiny_folder, facts="demo", device="cpu", **{"editor.steps": 3})
    task = task_manager.load([ORIGINAL])["tasks"][ORIGINAL]
    task.bind(lm.experiment)
    task.build_all_requests(limit=4)
    whole = lm.loglikelihood(task.instances)
    task.build_all_requests(limit=4, rank=1, world_size=2)
    strided = lm.loglikelihood([*task.instances, task.instances[0]])
    assert [r[0] for r in strided] == pytest.approx(
        [whole[i][0] for i in (2, 3, 6, 7, 2)], abs=1e-3
    )


@pytest.mark.parametrize(
    "options",
    [
        {"num_fewshot": 2},
        {"system_instruction": "Be brief."},
        {"apply_chat_template": True},
        {"apply_chat_template": True, "num_fewshot": 2},
        {"apply_chat_template": True, "num_fewshot": 2, "fewshot_as_multiturn": False},
    ],
    ids=str,
)
def test_edits_come_from_the_fact_whatever_the_context(evaluate, options, monkeypatch):
    fitted, fit = [], Rome.fit
    monkeypatch.setattr(Rome, "fit", lambda *args: fitted.extend(args[2]) or fit(*args))
    monkeypatch.setattr(tiny.tokenizer("pieces"), "chat_template", CHAT)
    results = evaluate({"tokenizer": tiny.tokenizer("pieces")}, **options)
    assert fitted == list(tiny.DEMO.facts[:4])
    for fact, sample in zip(fitted, results["samples"][ORIGINAL], strict=True):
        context, answer = sample["arguments"][0]
        assert context.endswith(fact.prompt)
        assert context != fact.prompt
        assert answer == f" {fact.target_new}"
        shots = [f for f in tiny.DEMO_TRAINING.facts if f"{f.prompt} {f.ground_truth}" in context]
        assert len(shots) == options.get("num_fewshot", 0)
    assert loglikelihoods(results) != pytest.approx(loglikelihoods(evaluate()), abs=1e-3)


def test_a_task_without_facts_never_runs_unedited_in_silence(evaluate, tiny_folder, task_manager):
    with pytest.raises(InputError, match=r"capitals has no facts.*editor=none"):
        evaluate(tasks=[ORIGINAL, stock_task()])
    ours = evaluate({"editor": "none"}, tasks=[ORIGINAL, stock_task()])
    arguments = {"pretrained": tiny_folder, "device": "cpu"}
    stock = simple_evaluate("hf", arguments, tasks=[stock_task()], task_manager=task_manager)
    assert ours["results"]["capitals"].items() > stock["results"]["capitals"].items()
    for pair in zip(
        *(r["samples"]["capitals"][0]["filtered_resps"] for r in (ours, stock)), strict=True
    ):
        assert pair[0][0] == pytest.approx(pair[1][0], abs=1e-5)


def test_our_tasks_refuse_a_model_that_cannot_edit(task_manager):
    with pytest.raises(InputError, match="needs --model edited-hf"):
        simple_evaluate("dummy", tasks=[ORIGINAL], task_manager=task_manager)


def test_a_group_of_fact_tasks_pools_ece(evaluate, tmp_path):
    def group(metric):
        (tmp_path / "group.yaml").write_text(
            f"group: g\ntask: [counterfact]\naggregate_metric_list: [{{metric: {metric}}}]"
        )
        manager = TaskManager(include_path=[TASK_FOLDER, tmp_path], include_defaults=False)
        return evaluate(tasks=["g"], task_manager=manager)

    results = group("ece")
    pairs = [sample["ece"] for samples in results["samples"].values() for sample in samples]
    assert results["groups"]["g"]["ece,none"] == pytest.approx(ece(*zip(*pairs, strict=True)))
    assert "acc,none" in group("acc")["groups"]["g"]


def test_a_task_may_work_out_the_pairs_itself(evaluate):
    listed = {"metric_list": [{"metric": "ece", "aggregation": "ece", "higher_is_better": False}]}
    own = stock_task(process_results=lambda doc, results: {"ece": (0.7, 1)}, **listed)
    table = evaluate({"editor": "none"}, tasks=[own])["results"]["capitals"]
    assert (table["ece,none"], table["ece_stderr,none"]) == pytest.approx((ece([0.7], [1]), 0))


@pytest.mark.parametrize(
    ("in_task", "in_model", "expected"), [(None, 10, 0.75), (1, 10, 0.05), (None, 1, 0.05)]
)
def test_bins_reach_a_stock_tasks_ece(evaluate, in_task, in_model, expected):
    pairs = iter([(0.2, 1), (0.7, 0)])
    entry = {"metric": "ece", "aggregation": "ece"} | ({"bins": in_task} if in_task else {})
    task = stock_task(
        process_results=lambda doc, results: {"ece": next(pairs)}, metric_list=[entry]
    )
    results = evaluate({"editor": "none", "bins": in_model}, tasks=[task])
    assert results["results"]["capitals"]["ece,none"] == pytest.approx(expected)
