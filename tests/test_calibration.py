import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.classification import binary_calibration_error

from lm_eval_kecal import ace, ece, mcs
from lm_eval_kecal.bootstrap import bootstrap_stderr
from lm_eval_kecal.calibration import ece_if_calibrated, equal_width_bins
from lm_eval_kecal.errors import InputError

confidences = st.floats(0, 1) | st.sampled_from([k / 10 for k in range(11)])
samples = st.lists(st.tuples(confidences, st.booleans()), min_size=1, max_size=60)
bin_counts = st.integers(1, 20)


def drawn(count, seed=0):
    random = np.random.default_rng(seed)
    confidence = random.beta(2, 1, count)
    return confidence, random.random(count) < confidence**2


@pytest.mark.parametrize("bins", [1, 7, 10, 15])
def test_ece_agrees_with_torchmetrics(bins):
    confidence, correct = drawn(2000, bins)
    expected = binary_calibration_error(torch.tensor(confidence), torch.tensor(correct), bins)
    assert ece(confidence, correct, bins) == pytest.approx(expected.item(), abs=1e-9)


def test_ace_is_torchmetrics_ece_when_both_make_the_same_bins():
    confidence = (np.arange(500) + 0.5) / 500
    correct = np.random.default_rng(0).random(500) < 0.6
    expected = binary_calibration_error(torch.tensor(confidence), torch.tensor(correct), 10)
    assert ace(confidence, correct) == pytest.approx(expected.item(), abs=1e-9)


def test_confidence_0_and_1_fall_in_the_end_bins():
    assert ece([0.95, 1.0], [1, 0]) == pytest.approx(0.475)
    assert ece([0.0, 0.05], [1, 0]) == pytest.approx(0.475)


@pytest.mark.parametrize("edge", [0.1, 0.2, 0.3, 0.6, 0.7])
def test_an_edge_belongs_to_the_bin_below(edge):
    assert ece([edge, edge - 0.05], [1, 0]) == pytest.approx(abs(2 * edge - 1.05) / 2)


def test_ace_by_hand():
    # Bins of three and two.
    assert ace([0.1, 0.2, 0.3, 0.8, 0.9], [0, 0, 1, 1, 0], 2) == pytest.approx((0.4 / 3 + 0.35) / 2)
    assert ace([0.2, 0.9], [1, 1]) == pytest.approx(0.45)
    assert ace([0.5] * 4, [1, 1, 0, 0], 2) == 0


@given(samples, bin_counts)
def test_ece_and_mcs_are_their_definitions(pairs, bins):
    gaps = []
    for index in range(bins):
        low, high = index / bins if index else -1, (index + 1) / bins
        gaps.append(sum(p - right for p, right in pairs if low < p <= high) / len(pairs))
    assert ece(*zip(*pairs, strict=True), bins) == pytest.approx(sum(map(abs, gaps)), abs=1e-12)
    assert mcs(*zip(*pairs, strict=True), bins) == pytest.approx(sum(gaps), abs=1e-12)


@given(samples, bin_counts, st.randoms(use_true_random=False))
def test_order_never_matters_and_values_stay_in_range(pairs, bins, random):
    columns = list(zip(*pairs, strict=True))
    shuffled = list(zip(*random.sample(pairs, len(pairs)), strict=True))
    for metric in (ece, ace, mcs):
        assert metric(*shuffled, bins) == pytest.approx(metric(*columns, bins), abs=1e-12)
    assert abs(mcs(*columns)) - 1e-12 <= ece(*columns, bins) <= 1
    assert 0 <= ace(*columns, bins) <= 1


@pytest.mark.parametrize("metric", [ece, ace, mcs])
def test_bootstrap_matches_the_spread_of_fresh_samples(metric):
    spread = np.std([metric(*drawn(400, seed)) for seed in range(300)])
    confidence, correct = drawn(400)
    stderr = bootstrap_stderr(metric, confidence, correct)
    assert stderr == pytest.approx(spread, rel=0.2)
    assert bootstrap_stderr(metric, confidence[::-1], correct[::-1]) == stderr


@given(st.lists(confidences, min_size=1, max_size=6), bin_counts)
def test_ece_if_calibrated_is_the_mean_over_every_possible_outcome(confidence, bins):
    confidence = np.array(confidence)
    expected = sum(
        np.where(correct, confidence, 1 - confidence).prod() * ece(confidence, correct, bins)
        for correct in itertools.product((0, 1), repeat=len(confidence))
    )
    assert ece_if_calibrated(confidence, bins) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], []), "non-empty"),
        (([0.5], [1, 0]), "one length"),
        (([0.5, float("nan")], [1, 0]), r"confidence\[1\] is nan"),
        (([50], [1]), "from 0 to 1"),
        (([0.5], [2]), "0 or 1"),
        (([0.5], [1], 0), "bins"),
        (([0.5], [1], 2.5), "bins"),
    ],
)
@pytest.mark.parametrize("metric", [ece, ace, mcs])
def test_bad_input_is_refused(metric, arguments, message):
    with pytest.raises(InputError, match=message):
        metric(*arguments)


def test_the_metrics_do_not_import_torch():
    code = "import sys; from lm_eval_kecal import ece; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("metric", [ece, ace, mcs])
@pytest.mark.parametrize("size", [40, 3000])
@pytest.mark.parametrize("always_right", [False, True])
def test_the_bootstrap_agrees_with_resampling_every_sample(metric, size, always_right):
    confidence, correct = drawn(size)
    if always_right:
        confidence, correct = 1 - confidence**8 / 20, np.ones(size)
    draws = np.random.default_rng(5).integers(size, size=(600, size))
    spread = np.std([metric(confidence[draw], correct[draw]) for draw in draws])
    assert bootstrap_stderr(metric, confidence, correct) == pytest.approx(spread, rel=0.12)


@given(st.integers(1, 3000))
def test_a_confidence_at_or_next_to_an_edge_is_in_the_bin_that_a_search_finds(bins):
    edges = np.arange(bins + 1) / bins
    near = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, 1)])
    assert np.array_equal(equal_width_bins(near, bins), np.searchsorted(edges[1:-1], near))


def test_ece_over_several_blocks_counts_and_checks_every_sample():
    confidence, correct = drawn(100_000)
    which = np.ceil(confidence * 10)
    gaps = [abs((confidence - correct)[which == number].sum()) for number in range(1, 11)]
    assert ece(confidence, correct) == pytest.approx(sum(gaps) / 100_000, abs=1e-12)
    confidence[70_000] = 2
    with pytest.raises(ValueError, match=r"confidence\[70000\]"):
        ece(confidence, correct)
