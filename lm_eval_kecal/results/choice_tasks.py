"""Reads a multiple-choice task, whether or not its run computed calibration."""

import math
from collections import Counter
from hashlib import sha256
from typing import Any

from lm_eval_kecal import choices
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.results.choice_samples import LeftOutError, Line, Sample
from lm_eval_kecal.results.confirming import agrees, confirmed
from lm_eval_kecal.results.omissions import Omissions
from lm_eval_kecal.results.runs import TOP_CHOICE, Outcomes, Question, Task
from lm_eval_kecal.results.stored import NO_FILTER, RESTORE, ChoicesRecord, Record, ResultsFile

DEFAULT_BINS = 10
NO_ACC = "it logs no acc"
NO_SAMPLES = "it has no samples file; run lm_eval with --log_samples"
NO_LENGTHS = "its samples do not show the choices' lengths"
DISAGREES = "its logged accuracy is not that of its top choices against its targets"


def filtered_name(name: str, filter: str, filters: int) -> str:
    return name if filter == NO_FILTER or filters == 1 else f"{name},{filter}"


def read_choice_task(file: ResultsFile, name: str, omissions: Omissions) -> list[Task]:
    """One for each of its filters and definitions of confidence."""
    tasks = []
    try:
        reader = _Reader(file, name)
        by_filter = reader.samples()
    except LeftOutError as reason:
        omissions.add(name, str(reason))
        return []
    for filter, samples in by_filter.items():
        own = filtered_name(name, filter, len(by_filter))
        for suffix in choices.CORRECTNESS:
            if "acc" not in file.figures(name, filter, suffix):
                if not suffix:
                    omissions.add(own, NO_ACC)
                continue
            try:
                tasks.append(task := reader.task(own, samples, filter, suffix))
            except LeftOutError as reason:
                omissions.add(own, str(reason), suffix)
                continue
            recorded = file.figures(name, filter, suffix)
            for metric, value in task.metrics.items():
                if metric in recorded and not agrees(recorded[metric], value):
                    omissions.differs(own, metric + suffix)
    return tasks


class _Reader:
    def __init__(self, file: ResultsFile, name: str) -> None:
        self.file, self.name, self.config = file, name, file.content.configs[name]
        self.record = file.record(name, "kecal", Record)
        # With it, the samples hold the run's own confidences.
        self.live = file.record(name, choices.RECORD, ChoicesRecord)
        self.delimiter = str(self.config.target_delimiter)
        prefix = str(self.config.gen_prefix or " ")
        if file.content.chat_template is not None and prefix[-1].isspace():
            self.delimiter = ""

    def samples(self) -> dict[str, dict[int, Sample]]:
        file, name, config = self.file, self.name, self.config
        # A task's class is not logged, but without doc_to_choice only its own code can score it.
        own_scoring = config.process_results is not None or config.doc_to_choice is None
        inferred = choices.reason_left_out(config.output_type, own_scoring, several_right=False)
        if reason := self.live.left_out if self.live else inferred:
            raise LeftOutError(reason)
        if not {key.partition(",")[0] for key in file.row(name)} & {*choices.CORRECTNESS.values()}:
            raise LeftOutError(NO_ACC)
        if not file.samples_path(name).exists():
            raise LeftOutError(NO_SAMPLES)
        lines = sorted(file.samples(name, Line), key=lambda line: line.doc_id)
        by_filter = {
            f: self._indexed([s for s in lines if s.filter == f]) for f in file.filters(name)
        }
        every = [sample for samples in by_filter.values() for sample in samples.values()]
        if all(sample.is_unlabelled(self.delimiter) for sample in every):
            raise LeftOutError(choices.UNLABELLED)
        if all(sample.lists_answers(self.delimiter) for sample in every):
            raise LeftOutError(choices.SEVERAL_RIGHT)
        return by_filter

    def _indexed(self, lines: list[Line]) -> dict[int, Sample]:
        """By task, document and which copy of it: `--samples` and data order change doc_id."""
        distinct = len({(line.doc_id, line.doc_hash) for line in lines})
        if not 0 < distinct == len(lines) == self.file.count(self.name):
            raise self.file.cut_off(self.name, f"{len(lines)} samples of {distinct} questions")
        copies: Counter[str] = Counter()
        samples = {}
        for line in lines:
            copies[line.doc_hash] += 1
            digest = sha256(ascii((self.name, line.doc_hash, copies[line.doc_hash])).encode())
            samples[int.from_bytes(digest.digest()[:8]) >> 1] = Sample.of(line)
        return samples

    def task(self, name: str, samples: dict[int, Sample], filter: str, suffix: str) -> Task:
        in_context = any(sample.choices_in_context for sample in samples.values())
        rankable = not suffix or (not in_context and self._lengths_known(samples))
        scores = {i: s.scores(self.delimiter, suffix) for i, s in samples.items() if rankable}
        before = None
        if self.live:
            after = self._outcomes(samples, "", suffix)
            if "pre_acc" in self.file.figures(self.name, filter, suffix):
                before = self._outcomes(samples, "pre_", suffix)
        elif rankable:
            shares = {index: choices.top_share(own) for index, own in scores.items()}
            after = self._outcomes(samples, "", suffix, shares)
        else:
            raise LeftOutError(NO_LENGTHS)
        task = Task(
            name=name,
            query=None,
            record=self.record,
            prompting=self.file.prompting(self.name, filter=filter != NO_FILTER and filter),
            questions={},
            confidence=TOP_CHOICE[suffix],
            bins=self.live.bins if self.live else DEFAULT_BINS,
            after=after,
            before=before,
            suffix=suffix,
            filter=filter,
        )
        task = confirmed(task, self.file, self.name, lambda metric: self._binding(metric, suffix))
        for index, _, correct in after.rows():
            question = self._question(samples[index], scores.get(index), bool(correct), in_context)
            task.questions[index] = question
        return task

    def _lengths_known(self, samples: dict[int, Sample]) -> bool:
        def all_start_with(start: str) -> bool:
            return all(c.startswith(start) for s in samples.values() for c in s.continuations)

        listed = str(self.config.target_delimiter)
        if self.delimiter != listed and self.file.content.lm_eval_version is None:
            # Some releases that log no version kept the delimiter under a chat template.
            return not all_start_with(listed)
        return all_start_with(self.delimiter)

    def _outcomes(
        self,
        samples: dict[int, Sample],
        prefix: str,
        suffix: str,
        shares: dict[int, float] | None = None,
    ) -> Outcomes:
        rows = []
        for index, sample in samples.items():
            correct = sample.line.metric(prefix + choices.CORRECTNESS[suffix])
            share: Any = shares[index] if shares else sample.line.metric(f"{prefix}conf{suffix}")
            if isinstance(share, float) and math.isnan(share):
                raise LeftOutError(choices.NOT_FINITE)
            if correct not in (0, 1) and not self.live:
                raise LeftOutError("a sample's accuracy is neither 0 nor 1")
            if correct not in (0, 1) or not isinstance(share, int | float) or not 0 <= share <= 1:
                raise InputError(
                    f"doc_id {sample.line.doc_id} in {self.file.samples_path(self.name)} has "
                    f"{prefix}acc{suffix} {correct!r:.60} and {prefix}conf{suffix} {share!r:.60}. "
                    f"{RESTORE}"
                )
            rows.append((index, share, correct))
        return Outcomes.of(rows)

    def _binding(self, metric: str, suffix: str) -> bool:
        """Whether the results file must agree: a task's YAML may define the name its own way."""
        for entry in self.config.metric_list or ():
            if entry.get("metric") == metric.removeprefix("pre_") + suffix and (
                "bins" in entry or entry.get("aggregation", "mean") not in ("mean", metric)
            ):
                return False
        return bool(self.live) or metric == "acc"

    def _question(
        self, sample: Sample, scores: list[float] | None, correct: bool, in_context: bool
    ) -> Question:
        prompt, texts = sample.shown(self.delimiter)
        said = right = None
        if scores:
            top = scores.index(max(scores))
            # Where the choices are in the context, the target is the text that follows them.
            golds = set() if in_context else sample.golds(self.delimiter)
            fitting = [gold for gold in golds if (gold == top) == correct]
            if golds and not fitting:
                raise LeftOutError(DISAGREES)
            possible = [top] if correct else [gold for gold in fitting if 0 <= gold < len(texts)]
            said, right = texts[top], texts[possible[0]] if len(possible) == 1 else None
        line = sample.line
        return Question(
            self.name, line.doc_id, prompt, right, said, line.prompt_hash, target=str(line.target)
        )
