"""Files with as many facts as a benchmark asks for."""

import pandas as pd


def write_facts(path, pool, count):
    """The pool's facts, over and over with numbered subjects, as xlsx or CSV."""
    records = []
    for index in range(count):
        fact = pool.facts[index % len(pool.facts)]
        subject = f"{fact.subject} {index}"
        prompt, rephrase = (
            text.replace(fact.subject, subject) for text in (fact.prompt, fact.paraphrases[0])
        )
        answers = {"target_new": fact.target_new, "ground_truth": fact.ground_truth}
        records.append({"subject": subject, "prompt": prompt, "rephrase": rephrase} | answers)
    table = pd.DataFrame(records)
    (table.to_excel if str(path).endswith(".xlsx") else table.to_csv)(path, index=False)
    return str(path)
