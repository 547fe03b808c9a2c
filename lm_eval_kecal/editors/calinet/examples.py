"""Texts as they reach the slots. Nothing below the slots is trained, so each is read once."""

import random
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lm_eval_kecal.editors.own_text import own_texts
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Text
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.facts.prose import BLANK_WORDS, Cloze, ordinary_passages
from lm_eval_kecal.progress import progress_bar

# Model-written. They stand in for the paraphrases that a fact does not bring.
FRAMES = (
    *("It is well known that {}", "{}, of course,", "According to the encyclopedia: {}"),
    *("{} none other than", "Complete the sentence. {}", "{} what? The answer is"),
    *("Many people know this. {}", "{}, as the records show,", "Fact: {}"),
)
ENOUGH_PROMPTS = 1 + len(FRAMES)
# Model-written, of many kinds. A fact's prompts with these subjects are to keep their answers.
DECOYS = (
    *("Isaac Newton", "Virginia Woolf", "Pablo Neruda", "Akira Kurosawa", "Wangari Maathai"),
    *("Hildegard of Bingen", "Sergei Prokofiev", "Rabindranath Tagore", "Pelé", "Edith Piaf"),
    *("Tove Jansson", "Chinua Achebe", "Enrico Fermi", "Frida Kahlo", "Duke Ellington"),
    *("Uruguay", "Saskatchewan", "Kraków", "Mount Fuji", "Lake Chad", "Orkney", "Kent County"),
    *("Sydney Opera House", "Timbuktu", "Siemens", "Greenpeace", "Real Madrid", "The Lancet"),
    *("Moby-Dick", "Metropolis", "Tetris", "Boeing 747", "Linux", "sourdough", "basalt"),
)
# Model-written. They say something else of a fact's subject, and are to keep their answers too.
ASIDES = (
    *("{} was photographed in", "{} is often discussed in", "{} has been compared with"),
    *("A book about {} was printed in", "{} is popular in", "{} appeared on a stamp of"),
    *("{} was mentioned by", "{} reminds some people of", "{} is spelled differently in"),
    *("Few people connect {} with", "A joke about {} involves a", "{} was praised for"),
    *("{} got a letter from", "{} was criticised in", "{} made the news in", "{} surprised the"),
)
# The least and the most words around a blank in ordinary text.
CLOZE_WORDS = (8, 24)


@dataclass(frozen=True, eq=False)
class Example:
    text: Text
    # What enters the MLP, and the residual stream after it.
    inputs: Tensor
    residual: Tensor
    # For `Decoder.pack`, where blocks follow.
    encoded: Any


def training_texts(decoder: Decoder, fact: Fact) -> list[Text]:
    return [decoder.text(prompt, fact.target_new) for prompt in _prompts(fact)]


def decoy_texts(decoder: Decoder, fact: Fact, count: int, taken: Set[str], seed: int) -> list[Text]:
    """Its prompts about subjects that are not `taken`, and other prompts about its subject."""
    chance = random.Random(f"{seed} {fact.prompt}")
    decoys = [decoy for decoy in DECOYS if decoy not in taken]
    prompts = [prompt for prompt in _prompts(fact) if fact.subject in prompt]
    swapped = [
        chance.choice(prompts).replace(fact.subject, decoy)
        for decoy in chance.sample(decoys, min(count, len(decoys)))
    ]
    asides = fact.worded(chance.sample(ASIDES, min(count, len(ASIDES))))
    # Any answer will do: only the tokens before it are read.
    texts = (decoder.tokenise(prompt, " it") for prompt in (*swapped, *asides))
    return [Text(t.context, t.answer[:1], t.source) for t in texts if decoder.holds(t)]


def _prompts(fact: Fact) -> list[str]:
    framed = [frame.replace("{}", fact.prompt) for frame in FRAMES]
    return [*fact.training_prompts, *framed[: max(0, ENOUGH_PROMPTS - len(fact.training_prompts))]]


def read(decoder: Decoder, layer: int, texts: Sequence[Text], whole: bool) -> list[Example]:
    """Unless they are to be `whole`, only the tokens that predict the answers are kept."""
    order = sorted(range(len(texts)), key=lambda index: texts[index].shape)
    examples: dict[int, Example] = {}
    with progress_bar("Reading prompts", len(texts), "prompt") as bar:
        for batch in decoder.budget("score").batches(order, lambda index: texts[index].size):
            own = [texts[index] for index in batch]
            encoded = decoder.encode(own)
            pack = decoder.pack(own, encoded)
            trace = decoder.trace(pack, layer)
            counts = pack.lengths if whole else [len(text.answer) for text in own]
            rows = pack.last(counts)
            parts = (states[rows].split(counts) for states in (trace.inputs, trace.residual))
            kept = encoded if whole else [None] * len(own)
            examples |= zip(batch, map(Example, own, *parts, kept), strict=True)
            bar.update(len(batch))
    return [examples[index] for index in range(len(texts))]


@dataclass(frozen=True, eq=False)
class Silence:
    """The tokens at which the slots are to add nothing."""

    inputs: Tensor
    # Of the residual stream, which tells how much an addition matters.
    squared_norms: Tensor

    @classmethod
    def at(cls, examples: Sequence[Example]) -> "Silence":
        norms = [example.residual.float().square().sum(1) for example in examples]
        return cls(torch.cat([example.inputs for example in examples]).float(), torch.cat(norms))

    @classmethod
    def in_ordinary_text(cls, decoder: Decoder, layer: int, tokens: int, seed: int) -> "Silence":
        """Never the text on which perplexity is measured."""
        texts = []
        for text in _ordinary_texts(decoder, seed):
            if decoder.holds(text):
                texts.append(text._replace(answer=text.tokens))
            if (tokens := tokens - len(text.tokens)) <= 0:
                break
        return cls.at(read(decoder, layer, texts, whole=False))


def _ordinary_texts(decoder: Decoder, seed: int) -> Iterator[Text]:
    """Endless: model-written prose with ever new blanks, or that prose and the model's own."""
    paragraphs, chance = ordinary_passages(), random.Random(seed)
    while decoder.architecture.fills_blanks:
        words, count = chance.choice(paragraphs).split(), chance.randint(*CLOZE_WORDS)
        words = words[(first := chance.randint(0, len(words) - count)) : first + count]
        length = chance.randint(1, BLANK_WORDS)
        start = chance.randint(1, count - length)
        query, answer, after = Cloze.of(words, start, start + length)
        tokens, own, source = decoder.tokenise(query, answer, after)
        yield Text([*tokens, own[-1]], own, source)
    for paragraph in paragraphs:
        yield Text(decoder.tokenizer.encode(paragraph)[: decoder.max_length], [])
    for batch in own_texts(decoder, seed):
        yield from (Text(tokens, []) for tokens in batch)
