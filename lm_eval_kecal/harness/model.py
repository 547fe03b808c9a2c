"""The model `edited-hf`."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lm_eval.api.instance import Instance
from torch import Tensor

from lm_eval_kecal.edit import NO_EDIT, Edit, applied, routed
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.experiment import Answer, Question
from lm_eval_kecal.harness.chats import last_questions
from lm_eval_kecal.harness.choice_tasks import ComparedResponse
from lm_eval_kecal.harness.lead import Lead
from lm_eval_kecal.harness.loading import LoadedLM
from lm_eval_kecal.harness.sharing import Leader
from lm_eval_kecal.harness.task import FactRequest, Response
from lm_eval_kecal.likelihoods import Continuation
from lm_eval_kecal.temporary import overridden

CPU_BATCH = 8

logger = logging.getLogger(__name__)


class EditedLM(LoadedLM):
    """lm-eval's `hf`, which answers each question about a fact under that fact's own edit."""

    # The tasks whose loglikelihoods also come from the unedited model.
    compared_tasks: frozenset[str] = frozenset()
    # Set on rank 0, while it deals out an evaluation's requests.
    leader: Leader | None = None
    # Set while a task without facts is answered.
    _decoder: Decoder | None = None
    _edit = NO_EDIT
    _lead = Lead()

    def check_tasks_without_facts(self, names: Sequence[str]) -> None:
        if names and self.experiment.edits and not self.experiment.is_joint:
            raise InputError(
                f"{', '.join(names):.200} has no facts to edit, so with mode=single it would score "
                "the unedited model. Give facts= and mode=batch or mode=sequential to run it on "
                "the edited model, or editor=none for the unedited one."
            )

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        questions = [r.question for r in requests if isinstance(r, FactRequest) and r.question]
        others = [r for r in requests if not isinstance(r, FactRequest)]
        stock = iter(self._before_and_after(others, disable_tqdm) if others else ())
        ours = []
        if questions:
            for answer in (self.leader.answer if self.leader else self.answer_alone)(questions):
                ours.append(Response((answer.score.loglikelihood, answer.score.is_greedy)))
                ours[-1].answer = answer
        responses = iter(ours)
        return [next(responses if isinstance(r, FactRequest) else stock) for r in requests]

    def answer_alone(self, questions: Sequence[Question]) -> list[Answer]:
        with self.decoder() as decoder:
            return self.experiment.answer(decoder, questions)

    def _before_and_after(
        self, requests: list[Instance], disable_tqdm: bool
    ) -> list[tuple[float, bool]]:
        responses = self._respond("loglikelihood", requests, True, disable_tqdm)
        compared = [i for i, r in enumerate(requests) if r.task_name in self.compared_tasks]
        before = [responses[i] for i in compared]
        if compared and self.experiment.edits:
            again = [requests[i] for i in compared]
            before = self._respond("loglikelihood", again, False, disable_tqdm)
        for index, response in zip(compared, before, strict=True):
            responses[index] = ComparedResponse(responses[index])
            responses[index].before = response
        return responses

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> Any:
        return self._respond("loglikelihood_rolling", requests, True, disable_tqdm)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> Any:
        return self._respond("generate_until", requests, True, disable_tqdm)

    def _respond(
        self, method: str, requests: list[Instance], edited: bool, disable_tqdm: bool
    ) -> list[Any]:
        if self.leader:
            return self.leader.respond(method, requests, edited)
        return self.respond_alone(method, requests, edited, disable_tqdm)

    def respond_alone(
        self, method: str, requests: list[Instance], edited: bool, disable_tqdm: bool
    ) -> list[Any]:
        """What `hf`'s method of that name gives, under the joint edit or without it."""
        own_method = getattr(super(), method)
        rolling = method == "loglikelihood_rolling"

        def stock(own: list[Instance]) -> list[Any]:
            with nullcontext() if method == "generate_until" else self._packed():
                if rolling and self._lead.tokens:
                    logger.warning(
                        "The edit's text leaves perplexity %d tokens a window.", self.max_length
                    )
                return own_method(own, disable_tqdm)

        return self._under_edits(method, requests, stock) if edited else stock(requests)

    def _under_edits(
        self, method: str, requests: list[Instance], stock: Callable[[list[Instance]], list[Any]]
    ) -> list[Any]:
        """What `hf`'s own code gives under the run's joint edit, if it has one."""
        self.check_tasks_without_facts(sorted({r.task_name or "A request" for r in requests}))
        if not self.experiment.is_joint:
            return stock(requests)
        with self.decoder() as decoder:
            joint = self.experiment.joint_edit(decoder)
        # A router never sees what is scored, and a text whose perplexity is asked is all scored.
        contexts = ["" if method == "loglikelihood_rolling" else r.args[0] for r in requests]
        if joint.router and self.tokenizer.chat_template:
            contexts = last_questions(contexts, self.apply_chat_template)
        groups: dict[Edit, list[int]] = {}
        for index, edit in enumerate(routed([joint] * len(requests), contexts)):
            groups.setdefault(edit, []).append(index)
        responses: dict[int, Any] = {}
        # One decoder for all of a router's edits: each new one would pack the weights again.
        with self._packed() if len(groups) > 1 and method != "generate_until" else nullcontext():
            for edit, indices in groups.items():
                with self._edited(edit, decoder):
                    responses |= zip(indices, stock([requests[i] for i in indices]), strict=True)
        return [responses[index] for index in range(len(requests))]

    @contextmanager
    def _edited(self, edit: Edit, decoder: Decoder) -> Iterator[None]:
        lead = Lead.of(edit, decoder)
        # `hf` cuts a long text on the left. With this window, it leaves room for the lead.
        window = decoder.max_length - len(lead.tokens)
        with (
            applied(decoder.model, [edit]),
            overridden(self, _edit=edit, _lead=lead, _max_length=window),
        ):
            yield

    @contextmanager
    def _packed(self) -> Iterator[None]:
        """Within this, `hf`'s loglikelihoods come from our decoder, if it can run the model."""
        if self._decoder or self._adapter_acts_outside() or self.backend != "causal":
            yield
            return
        with self.decoder() as decoder, overridden(self, _decoder=decoder):
            yield

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], *args: Any, **options: Any
    ) -> list[tuple[float, bool]]:
        """As `hf`'s, but the choices of a question share its tokens, and none is padded."""
        if self._decoder is None:
            return super()._loglikelihood_tokens(requests, *args, **options)
        window = self.max_length
        continuations = []
        for texts, context, own in requests:
            if not 0 < len(own) <= window:
                raise InputError(
                    f"The continuation of {texts!r:.200} has {len(own)} tokens, but needs 1 to "
                    f"{window}. Reword it, or raise max_length."
                )
            kept = self._lead.before(context[len(own) - window - 1 :])
            # A text whose perplexity is asked brings its BOS among the scored tokens.
            scored = self._lead.without_bos(own) or own
            continuations.append(Continuation((*kept, *scored), len(scored)))
        if cut := sum(len(context) + len(own) > window + 1 for _, context, own in requests):
            logger.warning("%d requests are over %d tokens, and lose their start.", cut, window)
        return self.experiment.likelihoods(self._decoder, continuations, self._edit is not NO_EDIT)

    def _model_generate(
        self, context: Tensor, max_length: int, stop: Any, **options: Any
    ) -> Tensor:
        added = 0
        if self._lead.tokens:
            led, options["attention_mask"] = self._lead.before_rows(
                context, options["attention_mask"], self.tokenizer.pad_token_id
            )
            added, context = led.shape[1] - context.shape[1], led
        return super()._model_generate(context, max_length + added, stop, **options)[:, added:]

    def _detect_batch_size(self, *args: Any, **options: Any) -> int:
        # `hf` tries batches of whole windows until memory runs out, which takes a CPU hours.
        if torch.device(self.device).type == "cpu":
            return min(CPU_BATCH, self.max_batch_size or CPU_BATCH)
        if self._decoder is not None:
            return self.max_batch_size or CPU_BATCH  # The decoder cuts it to what fits.
        return super()._detect_batch_size(*args, **options)

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Write nothing to --use_cache, where a stock model would find it."""
