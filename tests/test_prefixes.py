"""How far sequences start alike."""

from hypothesis import given
from hypothesis import strategies as st

from lm_eval_kecal.prefixes import shared_length

LISTS = st.lists(st.integers(0, 1), max_size=6)


@given(st.lists(LISTS | LISTS.map(tuple), min_size=1, max_size=4))
def test_it_is_the_longest_start_that_all_have(sequences):
    lengths = range(min(map(len, sequences)) + 1)
    alike = [n for n in lengths if len({tuple(own[:n]) for own in sequences}) == 1]
    assert shared_length(*sequences) == max(alike)
