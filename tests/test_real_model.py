"""This project's own gate. After an intended change, run it with --kecal-update."""


def test_rome_stays_calibrated(kecal):
    results = kecal.evaluate(tasks=["counterfact"], editor="rome", facts="demo", limit=16)
    assert results["counterfact_paraphrase"].ece < 0.5
    kecal.check(results, limits={"counterfact_original:acc": 0.9})
