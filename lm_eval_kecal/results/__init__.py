"""Reads what `lm_eval --output_path DIR --log_samples` wrote, without importing the harness."""

from lm_eval_kecal.results.assessment import PERPLEXITIES, SHARES, Assessment, Triple
from lm_eval_kecal.results.reading import NoCalibrationError, read_one_run, read_results
from lm_eval_kecal.results.runs import TOP_CHOICE, Outcomes, Results, Run, Task
from lm_eval_kecal.results.stored import FactsFile, NotMeasuredError, Record
from lm_eval_kecal.results.whole import check_whole

__all__ = [
    "PERPLEXITIES",
    "SHARES",
    "TOP_CHOICE",
    "Assessment",
    "FactsFile",
    "NoCalibrationError",
    "NotMeasuredError",
    "Outcomes",
    "Record",
    "Results",
    "Run",
    "Task",
    "Triple",
    "check_whole",
    "read_one_run",
    "read_results",
]
