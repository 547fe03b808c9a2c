"""A trained editor's file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lm_eval_kecal.edit import LowRank
from lm_eval_kecal.editors.retrieval import Encoder
from lm_eval_kecal.editors.serac.answering import Adapter, matrices
from lm_eval_kecal.editors.serac.scope import Classifier, Heads
from lm_eval_kecal.editors.serac.settings import SeracSettings
from lm_eval_kecal.editors.stored import ModelHeader, damaged
from lm_eval_kecal.editors.trained import hashes_of
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.files import stamp
from lm_eval_kecal.tensor_files import TensorFormat

FORMAT = TensorFormat("SERAC editor", 1)


class Header(ModelHeader):
    settings: SeracSettings
    retriever_fingerprint: str
    figures: dict[str, int | float]


def write(
    path: Path, header: Header, heads: Heads, adapter: Adapter, facts: Sequence[Fact]
) -> None:
    parts = {
        "scope": heads.state_dict(),
        "keys": {name: delta.keys for name, delta in adapter.items()},
        "values": {name: delta.values for name, delta in adapter.items()},
        "training": {"seen": hashes_of(facts)},
    }
    FORMAT.write(path, parts, header.model_dump())


@dataclass(frozen=True)
class Trained:
    path: Path
    header: Header
    sha256: str
    classifier: Classifier
    adapter: Adapter
    seen: frozenset[int]

    @classmethod
    def load(cls, path: Path, decoder: Decoder, encoder: Encoder) -> "Trained":
        header = Header.read(FORMAT, path)
        header.check_model(path, decoder)
        if header.retriever_fingerprint != encoder.fingerprint:
            raise InputError(
                f"{path} was trained with other weights in {header.settings.retriever}. Put those "
                "back, or leave editor.path out to train an editor with these."
            )
        parts, rank = FORMAT.tensors(path), header.settings.rank
        if not all(x.isfinite().all() for part in parts.values() for x in part.values()):
            raise damaged(path, "not all of its numbers are finite")
        heads, adapter = Heads(encoder.width).requires_grad_(False), {}
        try:
            heads.load_state_dict(parts["scope"])
            for name, inputs, outputs in matrices(decoder, header.settings):
                sides = (
                    parts["keys"][name].view(rank, inputs),
                    parts["values"][name].view(rank, outputs),
                )
                adapter[name] = LowRank(*(side.float().to(decoder.device) for side in sides))
            seen = frozenset(parts["training"]["seen"].tolist())
        except (KeyError, RuntimeError):
            raise damaged(path, "its tensors do not fit its header") from None
        return cls(path, header, stamp(str(path)), Classifier(heads, encoder), adapter, seen)
