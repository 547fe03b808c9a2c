"""A causal language model, frozen and set up for packed forward passes."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from lm_eval_kecal.architectures import Parts
from lm_eval_kecal.edit import Edit, applied
from lm_eval_kecal.engine.batching import Budget
from lm_eval_kecal.engine.cpu_kernels import faster_forwards
from lm_eval_kecal.engine.packing import ATTENTION, Pack
from lm_eval_kecal.engine.swapping import Forward, swapped
from lm_eval_kecal.engine.tokens import Tokenizer
from lm_eval_kecal.fingerprint import fingerprint

# Not cuDNN, which builds a kernel for each new shape. Nearly every pack has new shapes.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class MlpTrace:
    """One MLP's output matrix at each token of a pack."""

    keys: Tensor
    values: Tensor
    # The residual stream once the values are added.
    residual: Tensor
    # The model's last hidden states.
    hidden: Tensor


class Decoder:
    """Use inside `with`. Afterwards the model is as it was."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Tokenizer,
        max_length: int | None = None,
        batch_size: int | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.parts = Parts(model)
        self.architecture = self.parts.architecture
        # accelerate leaves offloaded weights on the meta device.
        self.device = torch.device("cpu") if model.device.type == "meta" else model.device
        self.max_length: int = max_length or model.config.max_position_embeddings
        # Logits are as wide as the vocabulary, so few rows are made at a time.
        self.head_rows = 96 if self.device.type == "cpu" else 1024
        self._batch_size, self._autocast_dtype = batch_size, autocast

    def __enter__(self) -> "Decoder":
        model = self.model
        with ExitStack() as undo:
            undo.enter_context(torch.no_grad())
            undo.enter_context(sdpa_kernel(SDPA_KERNELS))
            undo.callback(model.train, model.training)
            model.eval()
            for parameter in model.parameters():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
            undo.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation(ATTENTION)
            if self._autocast_dtype is None:
                undo.enter_context(swapped(faster_forwards(model)))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()
        # Outside `with`, the weights are the caller's to change.
        vars(self).pop("fingerprint", None)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.model)

    @property
    def precision(self) -> str:
        dtypes = filter(None, (self.model.dtype, self._autocast_dtype))
        return " under ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)

    @property
    def name(self) -> str:
        return self.model.name_or_path or f"an unnamed {self.architecture.model_type} model"

    def budget(self, work: str) -> Budget:
        return Budget.fitting(self.model, work, self._batch_size)

    def hidden(self, pack: Pack, edits: Sequence[Edit] = ()) -> Tensor:
        """The last hidden state of each token. `edits` has one edit a span, if any."""
        if self.model.config._attn_implementation != ATTENTION:
            raise RuntimeError("Use the Decoder inside `with`, or packed sequences see each other.")
        distinct = {edit: index for index, edit in enumerate(dict.fromkeys(edits))}
        owners = None
        if edits:
            by_span = torch.tensor([distinct[edit] for edit in edits])
            owners = by_span.repeat_interleave(torch.tensor(pack.lengths))
        with applied(self.model, list(distinct), owners), self.autocast():
            output = self.parts.body(
                input_ids=pack.tokens[None],
                position_ids=pack.positions[None],
                use_cache=False,
                kecal_pack=pack,
            )
        return output.last_hidden_state.squeeze(0)

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32, whatever the model's dtype."""
        with self.autocast():
            return self.parts.head(hidden).to(self.device, torch.float32)

    def read(
        self, hidden: Tensor, rows: Sequence[int], targets: Sequence[int]
    ) -> list[tuple[float, int, float]]:
        """At each row: its target's log-probability, the likeliest token, and that one's."""
        readings: list[tuple[float, int, float]] = []
        wanted = torch.tensor([rows, targets], device=self.device)
        for places, tokens in wanted.split(self.head_rows, dim=1):
            log_probs = self.logits(hidden[places.to(hidden.device)]).log_softmax(-1)
            best = log_probs.max(-1)
            columns = log_probs.gather(1, tokens[:, None])[:, 0], best.indices, best.values
            readings += zip(*(column.tolist() for column in columns), strict=True)
        return readings

    def trace(self, pack: Pack, layer: int) -> MlpTrace:
        seen: dict[str, Tensor] = {}
        matrix = self.model.get_submodule(self.architecture.mlp_output(layer))
        norm = self.parts.closing_norm(layer)
        with (
            matrix.register_forward_hook(lambda _, x, y: seen.update(keys=x[0], values=y)),
            (norm or self.parts.blocks[layer]).register_forward_hook(
                lambda _, x, y: seen.update(residual=x[0] if norm else y)
            ),
        ):
            hidden = self.hidden(pack)
        flat = {name: x.flatten(0, -2).to(self.device) for name, x in seen.items()}
        return MlpTrace(hidden=hidden, **flat)

    @contextmanager
    def resuming(self, layer: int, residual: Tensor) -> Iterator[None]:
        """Skip the blocks up to `layer`, and go on from a traced residual stream."""
        norm = self.parts.closing_norm(layer)
        resumed = (norm(residual) if norm else residual)[None]

        def resume(*args: Any, **kwargs: Any) -> Tensor:
            return resumed

        forwards: dict[Any, Forward] = dict.fromkeys(self.parts.blocks[: layer + 1], resume)
        with swapped(forwards):
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = self._autocast_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)
