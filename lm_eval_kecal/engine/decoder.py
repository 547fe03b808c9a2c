"""A causal language model, frozen and set up for packed forward passes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from lm_eval_kecal.architectures import Parts
from lm_eval_kecal.edit import Edit, applied
from lm_eval_kecal.engine.batching import Budget, Ceilings
from lm_eval_kecal.engine.cpu_kernels import faster_forwards
from lm_eval_kecal.engine.packing import ATTENTION, Pack, Rows, Span
from lm_eval_kecal.engine.read_back import read_back
from lm_eval_kecal.engine.swapping import Forward, swapped
from lm_eval_kecal.engine.tokens import Text, Tokenizer
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.fingerprint import fingerprint

# Not cuDNN, which builds a kernel for each new shape. Nearly every pack has new shapes.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Result = TypeVar("Result")


@dataclass(frozen=True)
class MlpTrace:
    """One MLP at each token of a pack. Keys enter its output matrix, and values leave it."""

    # What enters the MLP.
    inputs: Tensor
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
        self.batch_size, self._autocast_dtype = batch_size, autocast
        self.ceilings = Ceilings()
        self._kept: dict[Hashable, Any] = {}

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
            self._set_attention(undo)
            if self._autocast_dtype is None:
                undo.enter_context(swapped(faster_forwards(model)))
            self._undo = undo.pop_all()
        return self

    def _set_attention(self, undo: ExitStack) -> None:
        undo.callback(self.model.set_attn_implementation, self.model.config._attn_implementation)
        self.model.set_attn_implementation(ATTENTION)

    def __exit__(self, *error: object) -> None:
        self._undo.close()
        # Outside `with`, the weights are the caller's to change.
        vars(self).pop("fingerprint", None)
        self._kept.clear()

    def kept(self, key: Hashable, make: Callable[[], Result]) -> Result:
        """What `make` learns of the base model, made once for as long as the `with` lasts."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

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
        return self.ceilings.over(Budget.fitting(self.model, work, self.batch_size), work)

    def tokenise(self, query: str, answer: str, after: str = ".") -> Text:
        """`answer` has its leading space. A causal model never sees what comes `after` it."""
        context, own = self.tokenizer.encode_pair(query, answer)
        return Text((context + own)[:-1], own)

    def holds(self, text: Text) -> bool:
        return max(len(text.tokens), len(text.source)) <= self.max_length

    def text(self, prompt: str, answer: str) -> Text:
        """As an editor learns it."""
        text = self.tokenise(prompt, f" {answer}")
        if not self.holds(text):
            raise InputError(
                f"{prompt!r:.200} and its answer take {text.size} tokens, but the model's "
                f"window holds {self.max_length}. Shorten the fact, or raise max_length."
            )
        return text

    def encode(self, texts: Sequence[Text]) -> list[Any]:
        """What `pack` needs of each text besides its tokens. A causal model needs nothing."""
        return [None] * len(texts)

    def pack(self, texts: Sequence[Text], encoded: Sequence[Any] | None = None) -> Rows:
        return Pack([Span(text.tokens) for text in texts], self.device)

    def hidden(self, pack: Rows, edits: Sequence[Edit] = ()) -> Tensor:
        """The last hidden state of each token. `edits` has one edit a span, if any."""
        distinct = {edit: index for index, edit in enumerate(dict.fromkeys(edits))}
        owners = None
        if edits:
            by_span = torch.tensor([distinct[edit] for edit in edits])
            owners = by_span.repeat_interleave(torch.tensor(pack.footprints))
        with applied(self.model, list(distinct), owners), self.autocast():
            # A sharded model ends on another device.
            return pack.unpadded(self._run(pack)).to(self.device)

    def _run(self, pack: Any) -> Tensor:
        if self.model.config._attn_implementation != ATTENTION:
            raise RuntimeError("Use the Decoder inside `with`, or packed sequences see each other.")
        output = self.parts.body(
            input_ids=pack.tokens[None],
            position_ids=pack.positions[None],
            use_cache=False,
            kecal_pack=pack,
        )
        return output.last_hidden_state

    def closed(self, states: Tensor) -> Tensor:
        """The hidden states that a block's output would give, were it the last block."""
        with self.autocast():
            for module in self.parts.closing:
                states = module(states)
        return states

    def block_output(self, layer: int, residual: Tensor) -> Tensor:
        norm = self.parts.closing_norm(layer)
        return norm(residual) if norm else residual

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32, whatever the model's dtype."""
        with self.autocast():
            return self.parts.head(hidden).to(self.device, torch.float32)

    def read(
        self, hidden: Tensor, rows: Sequence[int], targets: Sequence[int]
    ) -> list[tuple[float, int, float]]:
        """At each row: its target's log-probability, the likeliest token, and that one's."""
        parts = []
        wanted = torch.tensor([rows, targets], device=self.device)
        for places, tokens in wanted.split(self.head_rows, dim=1):
            log_probs = self.logits(hidden[places.to(hidden.device)]).log_softmax(-1)
            best = log_probs.max(-1)
            parts.append((log_probs.gather(1, tokens[:, None])[:, 0], best.indices, best.values))
        columns = read_back([torch.cat(column) for column in zip(*parts, strict=True)])
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def trace(self, pack: Rows, layer: int, edits: Sequence[Edit] = ()) -> MlpTrace:
        seen: dict[str, Tensor] = {}
        matrix = self.model.get_submodule(self.architecture.mlp_output(layer))
        reader = self.model.get_submodule(self.parts.mlp_input(layer))
        norm = self.parts.closing_norm(layer)
        with (
            reader.register_forward_pre_hook(lambda _, x: seen.update(inputs=x[0])),
            matrix.register_forward_hook(lambda _, x, y: seen.update(keys=x[0], values=y)),
            (norm or self.parts.block_end(layer)).register_forward_hook(
                lambda _, x, y: seen.update(residual=x[0] if norm else y)
            ),
        ):
            hidden = self.hidden(pack, edits)
        flat = {name: pack.unpadded(x).to(self.device) for name, x in seen.items()}
        return MlpTrace(hidden=hidden, **flat)

    @contextmanager
    def resuming(self, layer: int, residual: Tensor, pack: Rows | None = None) -> Iterator[None]:
        """Skip the blocks up to `layer`, and go on from a traced residual stream."""
        resumed = self._as_a_block_returns(self.block_output(layer, residual), pack)

        def resume(*args: Any, **kwargs: Any) -> Any:
            return resumed

        forwards: dict[Any, Forward] = dict.fromkeys(self.parts.blocks[: layer + 1], resume)
        with swapped(forwards):
            yield

    def stopping(self, layer: int) -> AbstractContextManager[None]:
        """Skip a causal model's blocks after `layer`, for a trace that does not need them."""
        return swapped(dict.fromkeys(self.parts.blocks[layer + 1 :], lambda x, *_, **__: x))

    def _as_a_block_returns(self, states: Tensor, pack: Any) -> Any:
        return states[None]

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = self._autocast_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)
