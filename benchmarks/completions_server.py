"""An OpenAI-style /v1/completions on loopback, for the harness's local-completions back end.

    completions_server.py MODEL

It scores prompts of token ids (echo and logprobs) and generates only the one token that the
protocol adds. Prompts of one request share their common beginnings, so large batches are quickest.
"""

import json
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Event, Thread

import torch
from transformers import AutoModelForCausalLM

TOKENS_A_PASS = 256


def trees(prompts):
    """Numbers every distinct beginning of the prompts, in parts that fit one forward pass."""
    nodes, members = {}, []
    for prompt in sorted(set(prompts)):
        beginnings = [prompt[: end + 1] for end in range(len(prompt))]
        if members and len(nodes.keys() | beginnings) > TOKENS_A_PASS:
            yield nodes, members
            nodes, members = {}, []
        members.append((prompt, [nodes.setdefault(one, len(nodes)) for one in beginnings]))
    yield nodes, members


@torch.inference_mode()
def scored(model, prompts):
    """Each distinct prompt with its `logprobs`. For models with full causal attention."""
    for nodes, members in trees(prompts):
        mask = torch.full((len(nodes), len(nodes)), torch.finfo(torch.float32).min)
        for _, path in members:
            for depth, node in enumerate(path):
                mask[node, path[: depth + 1]] = 0
        logprobs = (
            model(
                input_ids=torch.tensor([[beginning[-1] for beginning in nodes]]),
                position_ids=torch.tensor([[len(beginning) - 1 for beginning in nodes]]),
                attention_mask=mask[None, None],
                use_cache=False,
            )
            .logits[0]
            .log_softmax(-1)
        )
        best, best_tokens = (column.tolist() for column in logprobs.max(-1))
        for prompt, path in members:
            following = [*prompt[1:], best_tokens[path[-1]]]
            yield (
                prompt,
                {
                    "token_logprobs": [None, *logprobs[path, following].tolist()],
                    "top_logprobs": [None, *({best_tokens[node]: best[node]} for node in path)],
                },
            )


@contextmanager
def serving(name):
    """Gives the URL, on a free port."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    class Completions(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            given = request["prompt"]
            prompts = [tuple(one) for one in (given if isinstance(given[0], list) else [given])]
            if not request.get("echo") or not isinstance(prompts[0][0], int):
                return self.send_error(400, "Only echoed prompts of token ids are served")
            logprobs = dict(scored(model, prompts))
            choices = [{"index": i, "logprobs": logprobs[one]} for i, one in enumerate(prompts)]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": choices}).encode())

    with HTTPServer(("127.0.0.1", 0), Completions) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/completions"
        finally:
            server.shutdown()


if __name__ == "__main__":
    with serving(sys.argv[1]) as url:
        print(url, flush=True)
        Event().wait()
