"""How `edited-hf` loads its model."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from lm_eval.models.huggingface import HFLM

from lm_eval_kecal.engine.blanks import decoder_for
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Tokenizer
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.harness.arguments import Arguments, explaining_unknown_arguments
from lm_eval_kecal.harness.bases import (
    check_adapter,
    check_base,
    keep_differentiable,
    split_quantisation,
)
from lm_eval_kecal.harness.patches import DEFAULT_PRETRAINED
from lm_eval_kecal.harness.ranks import Ranks, joined_ranks


class LoadedLM(HFLM):
    """lm-eval's `hf` with our arguments and defaults, and the experiment that they describe."""

    # Set under a launcher.
    ranks: Ranks | None = None

    def __init__(
        self,
        pretrained: Any = DEFAULT_PRETRAINED,
        device: str | None = None,
        dtype: str | torch.dtype | None = None,
        batch_size: int | str = "auto",
        **model_args: Any,
    ) -> None:
        self._arguments, hf_args = Arguments.split(model_args)
        self._quantisation, hf_args = split_quantisation(hf_args)
        self._hf_args = hf_args
        # As with `hf`, a model that the caller has loaded runs in the caller's process alone.
        loads = isinstance(pretrained, str | Path)
        if self._quantisation and not loads:
            raise InputError("A loaded model cannot be quantised. Give pretrained= its folder.")
        if loads and (ranks := joined_ranks()):
            # Or they would write the same files at once.
            folder = Path(hf_args.get("offload_folder") or "offload", f"rank{ranks.rank}")
            hf_args["offload_folder"] = str(folder)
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
        check_adapter(self.experiment.editor, self.model)
        keep_differentiable(self.model)
        # Under MPI, it is `hf` that joins the processes.
        self.ranks = joined_ranks() if loads else None
        # lm-eval is not to share anything out. It returns results where the rank is 0.
        self._rank, self._world_size = self.ranks.rank if self.ranks else 0, 1

    def _get_backend(self, config: Any, **options: Any) -> None:
        # HFLM calls this once it has the config and before it loads weights.
        self.experiment = self._arguments.experiment(config)
        super()._get_backend(config=config, **options)

    @property
    def experiment(self) -> Experiment:
        return self._experiment

    @experiment.setter
    def experiment(self, experiment: Experiment) -> None:
        """Studies and the pytest fixture give one loaded model many, and each must suit it."""
        check_base(experiment.editor, self.config, self._quantisation, self._hf_args)
        if hasattr(self, "_model"):
            check_adapter(experiment.editor, self.model)
        self._experiment = experiment

    def _create_model(self, **options: Any) -> None:
        asked = {"quantization_config": self._quantisation} if self._quantisation else {}
        super()._create_model(**options | asked)

    def decoder(self) -> Decoder:
        if self._adapter_acts_outside():
            raise InputError(
                "This peft= adapter acts outside the model's modules, as prompt tuning does, so "
                "edits and fact tasks would run without it. Use a LoRA adapter, or merge it."
            )
        fixed = self.batch_size_per_gpu
        return decoder_for(
            # A PEFT wrapper's adapters sit inside the model that it wraps.
            self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model,
            self.fact_tokenizer(),
            max_length=self.max_length,
            batch_size=fixed if isinstance(fixed, int) else None,
            autocast=self.mixed_precision_dtype,
        )

    def fact_tokenizer(self) -> Tokenizer:
        return Tokenizer(self.tokenizer, self.add_bos_token)

    def _adapter_acts_outside(self) -> bool:
        return any(
            config.is_prompt_learning
            or config.peft_type == "XLORA"
            or getattr(config, "alora_invocation_tokens", None)
            for config in getattr(self.model, "peft_config", {}).values()
        )

    def get_model_info(self) -> dict[str, Any]:
        info = super().get_model_info()
        if isinstance(self.pretrained, str):
            info["pretrained"] = self.pretrained
            info["model_sha"] = self.loaded_commit() or info["model_sha"]
        return info

    def loaded_commit(self) -> str | None:
        """From the hub's cache, which also knows it offline."""
        if Path(self.pretrained).is_dir():
            return None
        config = try_to_load_from_cache(self.pretrained, "config.json", revision=self.revision)
        return Path(config).parent.name if isinstance(config, str) else None
