"""Every editor, task and command as users start it, on few facts and on many. It resumes.

    python benchmarks/sweep.py results/sweep --pararel PARAREL --text WIKITEXT

No default was tuned on these facts, nor on SmolLM2-360M. Trained editors and key statistics come
from the cache. Where a row had to make one, delete it from rows.json and run this again.
"""

import argparse
import contextlib
import json
import shlex
import subprocess
import sys
from pathlib import Path

from common import GPT2, hardware, stopwatch
from many_facts import write_facts

from lm_eval_kecal.facts import load_facts

LARGE = "HuggingFaceTB/SmolLM2-360M"
BIN = Path(sys.executable).parent
FEW = 10
FT = {"pretrained": GPT2, "editor": "ft"}


def spelled(model_args):
    return shlex.quote(",".join(f"{key}={value}" for key, value in model_args.items()))


def lm_eval(tasks, **model_args):
    options = f"--tasks {tasks} --model_args {spelled(model_args)} --log_samples"
    return lambda n: f"lm_eval --model edited-hf {options} --limit {n} --output_path {tasks}{n}"


def python(count):
    call = f"simple_evaluate('edited-hf', {FT}, ['zsre'], limit={count})"
    return f"python -c {shlex.quote(f'from lm_eval import simple_evaluate; {call}')}"


def pytest(count):
    call = f"kecal.check(kecal.evaluate(tasks=['zsre'], limit={count}, **{FT}))"
    Path(f"test_{count}.py").write_text(f"def test_gate(kecal):\n    {call}\n")
    return f"pytest test_{count}.py --kecal-update --rootdir ."


def study(count):
    grid = {"models": [GPT2], "editors": ["ft"], "tasks": ["zsre"], "limit": count}
    Path("study.yaml").write_text(json.dumps(grid))
    return f"kecal study study.yaml -o study{count}"


def facts(suffix):
    return lambda n: f"kecal facts {write_facts(f'facts.{suffix}', load_facts('zsre'), n)}"


def train(count):
    model_args = {"pretrained": GPT2, "facts": "zsre", "edits": count}
    return f"kecal train calinet -a {spelled(model_args)} -o slots{count}.safetensors"


def export(count):
    return f"kecal export -a {spelled(FT)},facts=zsre,edits={count} -o model{count} --overwrite"


def rows(args):
    """Each one's name, its larger number of facts, and its command for a number."""
    for editor in ("none", "rome", "memit", "ike", "ft", "kn", "calinet"):
        yield (
            f"`{editor}`, SmolLM2-360M",
            40,
            lm_eval("zsre_paraphrase", pretrained=LARGE, editor=editor),
        )
    for editor in ("mend", "instructedit", "serac"):
        yield (
            f"`{editor}`, GPT-2",
            100,
            lm_eval("counterfact_paraphrase", pretrained=GPT2, editor=editor),
        )
    for task in ("zsre", "zsre_original_gen", "zsre_portability", "zsre_locality"):
        yield f"`{task}`", 100, lm_eval(task, **FT)
    for mode in ("batch", "sequential"):
        yield f"`zsre`, `mode={mode}`", 100, lm_eval("zsre", mode=mode, **FT)
    files = {"facts": args.pararel, "text": args.text}
    yield "`trex_cka`, unedited", 100, lm_eval("trex_cka", pretrained=GPT2, editor="none", **files)
    yield "`simple_evaluate`", 100, python
    yield "pytest", 100, pytest
    yield "`kecal study`", 100, study
    yield "`kecal export`", 100, export
    yield "`kecal report`", 100, lambda n: f"kecal report study{n} -o report.html"
    yield "`kecal check`", 100, lambda n: f"kecal check study{n} --baseline {n}.json --update"
    yield "`kecal train calinet`", 100, train
    yield "`kecal inspect`", 100, lambda n: f"kecal inspect slots{n}.safetensors"
    for suffix in ("csv", "xlsx"):
        yield f"`kecal facts`, {suffix}", 10_000, facts(suffix)


def seconds(command):
    program, *options = shlex.split(command)
    with Path("last.log").open("w") as log, stopwatch() as watch:
        subprocess.run([BIN / program, *options], check=True, stdout=log, stderr=log)
    return watch.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs' output, and the rows so far")
    parser.add_argument("--pararel", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    args = parser.parse_args()
    args.pararel, args.text = args.pararel.resolve(), args.text.resolve()
    args.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(args.folder):
        kept = Path("rows.json")
        done = json.loads(kept.read_text()) if kept.exists() else {}
        # So that no row pays for a cold disk, or for parsing lm-eval's task files.
        seconds(lm_eval("zsre", pretrained=LARGE, editor="none")(1))
        print(f"{hardware()}\n| | s for {FEW} facts | many | s for those | s a further fact |")
        for name, many, command in rows(args):
            if name not in done:
                done[name] = [seconds(command(count)) for count in (FEW, many)]
                kept.write_text(json.dumps(done, indent=1))
            short, long = done[name]
            each = max(0, long - short) / (many - FEW)
            print(f"| {name} | {short:.1f} | {many:,} | {long:.1f} | {each:.2f} |", flush=True)


if __name__ == "__main__":
    main()
