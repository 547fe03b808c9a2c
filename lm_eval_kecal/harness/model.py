"""The model `edited-hf`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Tokenizer
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness.arguments import Arguments, explaining_unknown_arguments
from lm_eval_kecal.harness.patches import DEFAULT_PRETRAINED
from lm_eval_kecal.harness.task import FactRequest, Response


class EditedLM(HFLM):
    """lm-eval's `hf`, which answers each question about a fact under that fact's own edit."""

    def __init__(
        self,
        pretrained: Any = DEFAULT_PRETRAINED,
        device: str | None = None,
        dtype: str | torch.dtype | None = None,
        batch_size: int | str = "auto",
        **model_args: Any,
    ) -> None:
        self._arguments, hf_args = Arguments.split(model_args)
        gpu = torch.cuda.is_available() and device != "cpu"
        if not (
            str(batch_size).startswith("auto") or (str(batch_size).isdigit() and int(batch_size))
        ):
            raise InputError(f"batch_size must be auto or a number of facts, not {batch_size!r}.")
        with explaining_unknown_arguments(HFLM):
            super().__init__(
                pretrained=str(pretrained) if isinstance(pretrained, Path) else pretrained,
                device=device or ("cuda" if gpu else "cpu"),
                # Half precision is slow on most CPUs, and its rounding depends on the batch.
                dtype=dtype or ("auto" if gpu else "float32"),
                batch_size=batch_size,
                **{"softmax_dtype": "float32"} | hf_args,
            )

    def _get_backend(self, config: Any, **options: Any) -> None:
        # HFLM calls this once it has the config and before it loads weights.
        self.experiment = self._arguments.experiment(config)
        super()._get_backend(config=config, **options)

    def check_tasks_without_facts(self, names: Sequence[str]) -> None:
        if names and self.experiment.edits:
            raise InputError(
                f"{', '.join(names):.200} has no facts to edit, so with "
                f"editor={self.experiment.editor.name} it would score the unedited model. "
                "Run it with editor=none, or run a task such as counterfact_paraphrase."
            )

    def decoder(self) -> Decoder:
        fixed = self.batch_size_per_gpu
        return Decoder(
            # A PEFT wrapper's adapters sit inside the model that it wraps.
            self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model,
            Tokenizer(self.tokenizer, self.add_bos_token),
            max_length=self.max_length,
            batch_size=fixed if isinstance(fixed, int) else None,
            autocast=self.mixed_precision_dtype,
        )

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        questions = [r.question for r in requests if isinstance(r, FactRequest) and r.question]
        others = [r for r in requests if not isinstance(r, FactRequest)]
        stock = iter(super().loglikelihood(self._unedited(others), disable_tqdm) if others else ())
        ours = []
        if questions:
            with self.decoder() as decoder:
                for answer in self.experiment.answer(decoder, questions):
                    ours.append(Response((answer.score.loglikelihood, answer.score.is_greedy)))
                    ours[-1].answer = answer
        responses = iter(ours)
        return [next(responses if isinstance(r, FactRequest) else stock) for r in requests]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> Any:
        return super().loglikelihood_rolling(self._unedited(requests), disable_tqdm)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> Any:
        return super().generate_until(self._unedited(requests), disable_tqdm)

    def _unedited(self, requests: list[Instance]) -> list[Instance]:
        self.check_tasks_without_facts(sorted({r.task_name or "A request" for r in requests}))
        return requests

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Write nothing to --use_cache, where a stock model would find it."""

    def get_model_info(self) -> dict[str, Any]:
        info = super().get_model_info()
        if isinstance(self.pretrained, str):
            info["pretrained"] = self.pretrained
            info["model_sha"] = self._loaded_commit() or info["model_sha"]
        return info

    def _loaded_commit(self) -> str | None:
        """From the hub's cache, which also knows it offline."""
        if Path(self.pretrained).is_dir():
            return None
        config = try_to_load_from_cache(self.pretrained, "config.json", revision=self.revision)
        return Path(config).parent.name if isinstance(config, str) else None
