from lm_eval_kecal.testing.contract import EditorContract


class TestRemind(EditorContract):
    editor, settings = "remind", {"times": 2}
