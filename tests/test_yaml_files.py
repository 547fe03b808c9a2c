import pytest

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.yaml_files import read_mapping


@pytest.fixture
def read(tmp_path):
    def write_and_read(text):
        (tmp_path / "file.yaml").write_text(text, encoding="utf-8")
        return read_mapping(tmp_path / "file.yaml")

    return write_and_read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("limit: 8\nmodel_args:\n  facts:\n", "lacks a value in line 3"),
        ("editor.layer: 010", "has 010 in line 1"),
        ("revision: 1:30", "reads as another number"),
        ("model_args: {facts:\xa0demo}", "no-break space in line 1"),
        ("a: " + "[" * 33, "limit of 32 levels"),
        ("a: !!bool maybe", "Cannot read"),
    ],
)
def test_what_yaml_would_misread_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_the_plain_ways_to_say_the_same_are_read(read):
    text = "a: null\nb: ''\nc: '010'\nd: 05\ne: 0.010\nf: x\xa0y"
    assert read(text) == {"a": None, "b": "", "c": "010", "d": 5, "e": 0.01, "f": "x\xa0y"}


def test_a_blank_setting_is_null(read):
    assert read("archive:\nlimit:\nsteps: 3") == {"archive": None, "limit": None, "steps": 3}
