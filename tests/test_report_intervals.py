import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lm_eval_kecal import intervals

confidences = st.floats(0, 1) | st.sampled_from([0.0, 0.5, 1.0])
outcome = st.tuples(confidences, st.booleans())
FIGURES = {
    "ece": lambda confidence, correct: intervals.ece(confidence, correct, 10),
    "ace": lambda confidence, correct: intervals.ace(confidence, correct, 10),
    "mcs": intervals.mcs,
    "abs_mcs": intervals.abs_mcs,
}


def ends(estimate):
    return estimate.low, estimate.high


@given(st.lists(st.booleans(), min_size=1, max_size=200))
def test_a_proportion_has_scipys_wilson_interval(hits):
    expected = stats.binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    assert ends(intervals.proportion(np.array(hits, float))) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("count", [800, 5000])
def test_a_paired_difference_on_many_facts_has_scipys_t_interval(count):
    random = np.random.default_rng(count)
    first = 0.6 * random.random(count)
    second = first + 0.4 * (random.random(count) < 0.5)
    low, high = stats.ttest_rel(second, first).confidence_interval()
    paired = (intervals.mean(second) - intervals.mean(first)).estimate()
    assert ends(paired) == pytest.approx((low, high), abs=0.05 * (high - low))


def test_facts_without_any_spread_get_the_rule_of_three():
    assert ends(intervals.mean(np.zeros(100)).estimate()) == pytest.approx((0, 0.03), abs=0.002)


@given(st.lists(st.tuples(outcome, outcome), min_size=1, max_size=12))
def test_an_interval_holds_its_estimate_and_never_claims_certainty(pairs):
    first, second = (np.array(side, float).T for side in zip(*pairs, strict=True))
    for figure in FIGURES.values():
        for resampled in (figure(*first), figure(*second) - figure(*first)):
            estimate = resampled.estimate()
            assert estimate.low - 1e-12 <= estimate.value <= estimate.high + 1e-12
            assert estimate.high - estimate.low > min(0.9, 2 / len(pairs))


@pytest.mark.parametrize(("count", "slope"), [(20, 1), (300, 1), (300, 0.8), (300, 0.3)])
def test_intervals_cover_the_truth(count, slope):
    # Confidence is uniform and accuracy is slope * confidence, so every figure is (1 - slope) / 2.
    random = np.random.default_rng(0)
    truth, trials = (1 - slope) / 2, 120
    covered = np.zeros((len(FIGURES), 2))
    for _ in range(trials):
        confidence, chance = random.random((2, count))
        for row, figure in enumerate(FIGURES.values()):
            calibrated = figure(confidence, 1.0 * (chance < confidence))
            own = figure(confidence, 1.0 * (chance < slope * confidence))
            for column, estimate in enumerate((own.estimate(), (own - calibrated).estimate())):
                covered[row, column] += estimate.low <= truth <= estimate.high
    assert covered.min() / trials >= 0.9


def test_a_clear_ece_has_the_width_of_scipys_bootstrap():
    random = np.random.default_rng(0)
    confidence = random.random(800)
    correct = 1.0 * (random.random(800) < 0.2 * confidence)
    expected = stats.bootstrap((confidence - correct,), np.mean, rng=0).confidence_interval
    for figure in FIGURES.values():
        assert ends(figure(confidence, correct).estimate()) == pytest.approx(expected, abs=0.003)


def test_unequal_samples_cannot_be_paired():
    with pytest.raises(ValueError, match="Cannot pair"):
        intervals.mean(np.ones(3)) - intervals.mean(np.ones(4))
