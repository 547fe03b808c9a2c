"""Our editors under the contract that ships in the package."""

import pytest
import tiny

from lm_eval_kecal.architectures import LAYOUTS
from lm_eval_kecal.editors import EDITORS
from lm_eval_kecal.testing.contract import EditorContract

FEW = ("gpt2", "opt/350m", "t5")


class TestNone(EditorContract):
    editor = "none"


class TestRome(EditorContract):
    editor, settings = "rome", {"steps": 4, "layer": 1}


class TestMemit(EditorContract):
    editor, settings = "memit", {"steps": 4, "layer": 2, "spread": 2}


class TestKn(EditorContract):
    editor, settings = "kn", {"steps": 2}


class TestIke(EditorContract):
    editor = "ike"

    @pytest.fixture(scope="class")
    @classmethod
    def editor_settings(cls, tiny_retriever):
        return {"demonstrations": 3, "retriever": tiny_retriever}


class TestMend(EditorContract):
    editor, settings = "mend", tiny.MEND


class TestSerac(EditorContract):
    editor, architectures = "serac", ("gpt2", "opt/350m", "mixtral")

    @pytest.fixture(scope="class")
    @classmethod
    def editor_settings(cls, tiny_retriever):
        return tiny.SERAC | {"retriever": tiny_retriever}


class TestInstructEdit(EditorContract):
    editor, settings = "instructedit", tiny.MEND | {"max_facts": 24}
    architectures = ("gpt2", "opt/350m", "llama")


class TestCaliNet(EditorContract):
    editor, settings = "calinet", tiny.CALINET


class TestCaliNetEarly(EditorContract):
    editor, settings, architectures = "calinet", tiny.CALINET | {"layer": 1}, FEW


class TestFt(EditorContract):
    editor, settings = "ft", tiny.FT


class TestFtAll(EditorContract):
    editor, settings, architectures = "ft", tiny.FT | {"weights": "all"}, FEW


def test_every_editor_and_architecture_is_under_contract():
    # test_easyedit.py has the one that needs a package to run.
    assert {*EDITORS} - {"easyedit"} <= {suite.editor for suite in EditorContract.__subclasses__()}
    kinds = tiny.DENSE | tiny.EXPERTS | tiny.BLANK_FILLERS
    assert {kind.split("/")[0] for kind in kinds} == set(LAYOUTS)
