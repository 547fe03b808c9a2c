"""Trains the scope classifier, and measures it."""

import random
import re
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from lm_eval_kecal.editors.serac.memory import Memory
from lm_eval_kecal.editors.serac.mentions import BLANK, Subjects, find, words_of
from lm_eval_kecal.editors.serac.scope import FEATURES, Classifier, Embed, Entry, Heads
from lm_eval_kecal.facts import Fact

SUBJECT_DECAY = 1e-4
FRAMES_PER_STEP = 384
PAIRS_PER_STEP = 64
METRIC_LR, METRIC_DECAY, SCALE_LR = 0.01, 0.001, 0.02
# Against 1 for the wordings of one relation: most pairs of two relations are easy.
APART_WEIGHT = 5


def train_heads(
    facts: Sequence[Fact], wordings: Sequence[Sequence[str]], embed: Embed, steps: int, seed: int
) -> Heads:
    chance = random.Random(seed)
    relations = {
        template.replace("{}", BLANK): index
        for index, own in enumerate(wordings)
        for template in own
    }
    pairs = list(dict.fromkeys(_frame_pairs(facts)))
    frames = list(dict.fromkeys([*relations, *(frame for pair in pairs for frame in pair[:2])]))
    embeddings, rows = embed(frames), {frame: row for row, frame in enumerate(frames)}
    heads = Heads(embeddings.shape[1])
    with torch.enable_grad():
        _fit_subject(heads, list(_subject_examples(facts, chance)))
        numbered = [(rows[one], rows[other], same) for one, other, same in pairs]
        _fit_relation(heads, embeddings, list(relations.values()), numbered, steps, chance)
    return heads.requires_grad_(False)


def rates(facts: Sequence[Fact], classifier: Classifier) -> dict[str, float]:
    """With each fact stored alone, the shares of three kinds of query that are put in scope."""
    hits: dict[str, list[bool]] = {}
    for fact in facts:
        memory = Memory([fact], classifier)
        for name, queries in {
            "true_positive_rate": fact.paraphrases,
            "false_positive_rate": [probe.prompt for probe in fact.unrelated],
            "other_subject_rate": [f.prompt for f in facts if f.subject != fact.subject],
        }.items():
            hits.setdefault(name, []).extend(index == 0 for index in memory.recall(queries))
    return {name: fmean(own) for name, own in hits.items() if own}


def _subject_examples(
    facts: Sequence[Fact], chance: random.Random
) -> Iterator[tuple[list[float], bool]]:
    names = {words_of(fact.subject): fact.subject for fact in facts}
    subjects = Subjects(names)
    words = [word for name in names.values() for word in name.split()]
    for fact in facts:
        entry = Entry.of(fact)
        for query in (fact.prompt, *fact.paraphrases):
            if mention := find(entry.subject, query):
                yield entry.features(mention), True
        for probe in fact.unrelated:
            # The other probes differ in their relation, which this head cannot see.
            if (mention := find(entry.subject, probe.prompt)) and entry.features(mention)[-1]:
                yield entry.features(mention), False
        near = (names[subject] for subject in subjects.nearest(fact.subject, 2))
        for name in (*near, *_look_alikes(fact.subject, words, chance)):
            mention = find(entry.subject, fact.prompt.replace(fact.subject, name))
            if mention and mention.words != entry.subject:
                yield entry.features(mention), False


def _look_alikes(name: str, words: Sequence[str], chance: random.Random) -> Iterator[str]:
    """Names of other things, since few files have many that are alike."""
    own = name.split()
    if len(own) == 1:
        yield from (f"{name} {chance.choice(words)}", f"{chance.choice(words)} {name}")
    own[chance.randrange(len(own))] = chance.choice(words)
    yield " ".join(own)
    yield re.sub(r"\d\b", lambda digit: str((int(digit[0]) + 1) % 10), name, count=1)


def _frame_pairs(facts: Sequence[Fact]) -> Iterator[tuple[str, str, bool]]:
    """Two frames, and whether they ask the same."""
    for fact in facts:
        entry = Entry.of(fact)
        unrelated = ((probe.prompt, False) for probe in fact.unrelated)
        for query, same in (*((prompt, True) for prompt in fact.paraphrases), *unrelated):
            mention = find(entry.subject, query)
            if mention and mention.words == entry.subject and not entry.features(mention)[-1]:
                yield entry.frame, mention.frame, same


def _fit_subject(heads: Heads, examples: list[tuple[list[float], bool]]) -> None:
    features = torch.tensor([own for own, _ in examples]).view(-1, FEATURES)
    labels = torch.tensor([float(same) for _, same in examples])
    optimiser = torch.optim.LBFGS(
        [heads.subject_weights, heads.subject_bias], max_iter=100, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        error = binary_cross_entropy_with_logits(heads.same_subject(features), labels)
        total = error + SUBJECT_DECAY * heads.subject_weights.square().sum()
        total.backward()
        return total.detach()

    optimiser.step(loss)


def _fit_relation(
    heads: Heads,
    embeddings: Tensor,
    relations: list[int],
    pairs: list[tuple[int, int, bool]],
    steps: int,
    chance: random.Random,
) -> None:
    """The first embeddings are of wordings, which `relations` labels. `pairs` are the facts'."""
    optimiser = torch.optim.Adam([heads.metric], METRIC_LR)
    optimiser.add_param_group({"params": [heads.slope, heads.boundary], "lr": SCALE_LR})
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    labels = torch.tensor(relations)
    for _ in range(steps):
        rows = chance.sample(range(len(labels)), min(len(labels), FRAMES_PER_STEP))
        places = heads.placed(embeddings[rows])
        logits = heads.same_relation(places @ places.T)
        loss = _loss(logits, labels[rows, None] == labels[rows], APART_WEIGHT)
        if pairs:
            ones, others, same = torch.tensor(chance.choices(pairs, k=PAIRS_PER_STEP)).T
            cosines = torch.linalg.vecdot(*(heads.placed(embeddings[x]) for x in (ones, others)))
            loss = loss + _loss(heads.same_relation(cosines), same.bool(), 1)
        optimiser.zero_grad()
        (loss + METRIC_DECAY * heads.metric.square().sum()).backward()
        optimiser.step()
        schedule.step()


def _loss(logits: Tensor, same: Tensor, apart_weight: float) -> Tensor:
    """Each class counts by its weight, however many examples it has."""
    weights = torch.where(same, 1 / same.sum(), apart_weight / (~same).sum())
    return (weights * softplus(torch.where(same, -logits, logits))).sum()
