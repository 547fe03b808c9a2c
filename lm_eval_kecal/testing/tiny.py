"""Tiny random-weight models and tokenizers, made without a network."""

from functools import cache
from typing import Any

import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    T5Config,
    T5ForConditionalGeneration,
)

from lm_eval_kecal.engine.blanks import decoder_for
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Tokenizer
from lm_eval_kecal.facts import demo_prose, load_facts, load_train_facts

VOCABULARY = 600
DEMO = load_facts("demo")
DEMO_TRAINING = load_train_facts(None, DEMO)

_GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = _GROUPED | {"num_experts_per_tok": 2}
DENSE: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "gpt_neox": {"intermediate_size": 64},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.15},
    # OPT-350M's layout: the norm comes last, and the embeddings are narrower.
    "opt/350m": {
        "ffn_dim": 64,
        "word_embed_proj_dim": 16,
        "do_layer_norm_before": False,
        "init_std": 0.15,
    },
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 6},
    "qwen2": _GROUPED | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2},
    "qwen3": _GROUPED,
    "gemma": _GROUPED,
    "phi": {"intermediate_size": 64},
}
EXPERTS: dict[str, dict[str, Any]] = {
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
}
BLANK_FILLERS: dict[str, dict[str, Any]] = {
    "t5": {},
    # T5 v1.1 and Flan-T5: a gated MLP, and no scale before the head.
    "t5/gated": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}


@cache
def tokenizer(style: str = "bytes") -> Any:
    """`bytes` works as GPT-2's does. `pieces` works as Llama's: a BOS, and a space before all.

    `blanks` works as T5's: sentinels, and an EOS.
    """
    backend = Backend(models.BPE(unk_token="<unk>"))
    if style == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        template = "$A </s>" if style == "blanks" else "<s> $A"
        special = [("<s>", 0), ("</s>", 1)]
        backend.post_processor = processors.TemplateProcessing(template, None, special)
        alphabet = [*map(chr, range(33, 127)), "\n"]
    claims = [f"{fact.prompt} {fact.target_new} {fact.ground_truth}" for fact in DEMO.facts]
    sentinels = ["<extra_id_0>", "<extra_id_1>"] * (style == "blanks")
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<unk>", *sentinels],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([demo_prose(), *claims], trainer)
    named = {"unk_token": "<unk>", "extra_special_tokens": sentinels} if sentinels else {}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", **named
    )


def _t5(kind: str, **changes: Any) -> Any:
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4, "vocab_size": VOCABULARY}
    layers = {"num_layers": 2, "num_decoder_layers": 3, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    made = T5ForConditionalGeneration(T5Config(**sizes | layers | BLANK_FILLERS[kind] | changes))
    return made.eval()


def model(kind: str = "llama", **changes: Any) -> Any:
    if kind in BLANK_FILLERS:
        return _t5(kind, **changes)
    common = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        # Large enough for the context to matter to every score.
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 1,
    }
    config = AutoConfig.for_model(kind.split("/")[0], **common | (DENSE | EXPERTS)[kind] | changes)
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in made.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.05)
    return made


def decoder(network: Any = None, style: str = "bytes", **options: Any) -> Decoder:
    network = model() if network is None else network
    style = "blanks" if network.config.is_encoder_decoder else style
    return decoder_for(network, Tokenizer(tokenizer(style)), **options)
