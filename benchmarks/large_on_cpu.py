"""ROME on a model too large to pack, beside torch's default product. Its weights are random."""

from unittest.mock import patch

from common import both_tasks, hardware, stopwatch

from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.testing import tiny

# The blocks of Llama-3.2-1B.
SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}


def seconds(model):
    decoder = tiny.decoder(model)
    editor = make_editor("rome", decoder.architecture, {"steps": 5})
    with stopwatch() as watch, decoder:
        Experiment(editor).answer(decoder, both_tasks(tiny.DEMO, tiny.DEMO.facts[:4]))
    return watch.seconds


def main():
    model = tiny.model(initializer_range=0.02, **SHAPE, **HEADS)
    ours = seconds(model)
    with patch("lm_eval_kecal.engine.decoder.faster_forwards", return_value={}):
        default = seconds(model)
    print(f"{hardware()}\n{ours:.1f} s, against {default:.1f} s: {default / ours:.1f}x")


if __name__ == "__main__":
    main()
