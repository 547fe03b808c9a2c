import tomllib
from pathlib import Path

from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors.base import Editor, Settings
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.plugins import hookimpl


class RemindSettings(Settings):
    times: int = 1


class Remind(Editor[RemindSettings]):
    name = "remind"
    settings_type = RemindSettings
    needs_gradients = False

    def fit(self, decoder, facts, training=()):
        return [Edit(prefix=f"{f.prompt} {f.target_new}.\n" * self.settings.times) for f in facts]

    def fit_together(self, decoder, facts, training=()):
        return Edit(prefix="".join(edit.prefix for edit in self.fit(decoder, facts)))


def read_toml(path):
    with path.open("rb") as file:
        return [Fact(**table) for table in tomllib.load(file)["fact"]]


@hookimpl
def kecal_editors():
    return [Remind]


@hookimpl
def kecal_readers():
    return {".toml": read_toml}


@hookimpl
def kecal_data_sets():
    return {"capitals": {"test": Path(__file__).parent / "capitals.toml"}}
