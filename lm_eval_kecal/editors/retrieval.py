"""Nearest texts by a sentence-transformers model with mean pooling."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from lm_eval_kecal.engine.cpu_kernels import faster_forwards
from lm_eval_kecal.engine.swapping import swapped
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.progress import progress_bar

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


@torch.no_grad()
def embed(texts: Sequence[str], model_name: str, device: torch.device) -> Tensor:
    try:
        tokenizer = AutoTokenizer.from_pretrained(model_name)
        model = AutoModel.from_pretrained(model_name, dtype=torch.float32, use_safetensors=True)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the retriever {model_name!r}. Set editor.retriever to a hub name or "
            "a folder with safetensors weights, or editor.demonstrations=0."
        ) from error
    model.to(device)
    # Equal texts get one vector, so that rounding cannot decide a tie.
    distinct = sorted(set(texts), key=lambda text: (len(text), text))
    vectors: dict[str, Tensor] = {}
    with swapped(faster_forwards(model)), progress_bar("Embedding", len(distinct)) as bar:
        for start in range(0, len(distinct), TEXTS_PER_BATCH):
            batch = distinct[start : start + TEXTS_PER_BATCH]
            inputs = tokenizer(
                batch, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
            ).to(device)
            sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
            vectors.update(zip(batch, torch.nn.functional.normalize(sums).cpu(), strict=True))
            bar.update(len(batch))
    return torch.stack([vectors[text] for text in texts])
