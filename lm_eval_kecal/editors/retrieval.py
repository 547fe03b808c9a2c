"""Nearest texts by a sentence-transformers model with mean pooling."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from lm_eval_kecal.engine.cpu_kernels import faster_forwards
from lm_eval_kecal.engine.swapping import swapped
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.fingerprint import fingerprint
from lm_eval_kecal.progress import progress_bar

RETRIEVER = "sentence-transformers/all-MiniLM-L6-v2"
# all-MiniLM-L6-v2 was published with this limit.
MAX_TOKENS = 256
TEXTS_PER_BATCH = 64


def by_nearness(
    queries: Sequence[str], corpus: Sequence[str], model_name: str, device: torch.device
) -> Iterator[list[int]]:
    """For each query, the indices of the whole corpus, the nearest first."""
    vectors = embed([*queries, *corpus], model_name, device)
    for query in vectors[: len(queries)]:
        yield (vectors[len(queries) :] @ query).argsort(descending=True, stable=True).tolist()


def embed(texts: Sequence[str], model_name: str, device: torch.device) -> Tensor:
    return Encoder(model_name, device, ", or editor.demonstrations=0")(texts)


class Encoder:
    """Gives each text a vector of length 1, on the CPU."""

    def __init__(self, model_name: str, device: torch.device, other_fix: str = "") -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(model_name)
            model = AutoModel.from_pretrained(model_name, dtype=torch.float32, use_safetensors=True)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot load the retriever {model_name!r}. Set editor.retriever to a hub name or "
                f"a folder with safetensors weights{other_fix}."
            ) from error
        self.model = model.to(device).requires_grad_(False)
        self.width: int = model.config.hidden_size
        self._forwards = faster_forwards(self.model)

    @cached_property
    def fingerprint(self) -> str:
        # The pooler goes unused, and is random where a model was published without one.
        used = (part for name, part in self.model.named_children() if name != "pooler")
        return fingerprint(torch.nn.ModuleList(used))

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        # Equal texts get one vector, so that rounding cannot decide a tie.
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        vectors: dict[str, Tensor] = {}
        with swapped(self._forwards), progress_bar("Embedding", len(distinct)) as bar:
            for start in range(0, len(distinct), TEXTS_PER_BATCH):
                batch = distinct[start : start + TEXTS_PER_BATCH]
                vectors.update(zip(batch, self._pooled(batch), strict=True))
                bar.update(len(batch))
        return torch.stack([vectors[text] for text in texts])

    def _pooled(self, batch: list[str]) -> Tensor:
        inputs = self.tokenizer(
            batch, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        ).to(self.model.device)
        states = self.model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1)).cpu()
