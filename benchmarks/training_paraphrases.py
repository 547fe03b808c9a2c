"""Model-written paraphrases for WikiData_counterfact's training split, which has none."""

from dataclasses import replace

PARAPHRASES = {
    "The occupation of {} is": ("{}'s job is", "By profession, {} is"),
    "The gender of {} is": ("{}'s gender is given as", "In terms of gender, {} is"),
    "The name of the country of citizenship of {} is": (
        "{} is a citizen of",
        "The country in which {} holds citizenship is",
    ),
    "{} follows": ("{} comes after", "The one that came before {} is"),
    "{} is followed by": ("{} comes before", "The one that came after {} is"),
    "The name of the employer of {} is": ("{} works for", "The organisation that employs {} is"),
    "The place of birth of {} is": ("{} was born in", "The birthplace of {} is"),
    "The place of death of {} is": ("{} died in", "The place where {} died is"),
    "The name of the country which {} is associated with is": (
        "{} is linked to the country called",
        "The country connected with {} is",
    ),
    "The name of the author of {} is": ("{} was written by", "The writer of {} is"),
    "The name of the father of {} is": ("{}'s father is called", "The man who fathered {} is"),
    "The name of the mother of {} is": ("{}'s mother is called", "The woman who bore {} is"),
    "The name of the child of {} is": ("{} has a child named", "A child of {} is called"),
    "The name of the spouse of {} is": ("{} is married to", "The person married to {} is"),
    "The name of the position held by {} is": ("{} serves as", "The office that {} holds is"),
    "The name of the award {} won is": ("{} received the award", "The prize given to {} is"),
    "The name of the sports team which {} is a member of is": (
        "{} plays for the team",
        "The team that {} belongs to is",
    ),
}


def with_paraphrases(facts):
    """The facts of those relations, with the two wordings in turn."""
    known = [(f, PARAPHRASES.get(f.prompt.replace(f.subject, "{}"))) for f in facts]
    return [
        replace(fact, paraphrases=(wordings[index % 2].format(fact.subject),))
        for index, (fact, wordings) in enumerate(known)
        if wordings
    ]
