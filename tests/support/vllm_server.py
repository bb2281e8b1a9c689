"""A stand-in for vLLM's server, written from what TRL's client sends. NCCL's part is a plain list."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from trl.generation import vllm_client, vllm_generation
from trl.trainer import grpo_trainer


def completion(prompt, number):
    return [10 + (sum(prompt) + 7 * number + i * i) % 200 for i in range(4 + number)] + [2]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        model = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
        self.answer({"data": [{"id": "tiny"}], "vllm_config": {"model_config": model}})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.requests.append((self.path, request))
        choices = []
        for prompt in request.get("prompt", ()):
            for ids in (completion(prompt, number) for number in range(request["n"])):
                logprobs = {"tokens": [f"token_id:{x}" for x in ids], "token_logprobs": [-5.5] * len(ids)}
                logprobs["top_logprobs"] = [None] * len(ids)
                choices.append({"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs})
        self.answer({"choices": choices})

    def answer(self, body):
        data = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def start():
    """Serve on a free local port, and make TRL's client in this process work without vLLM."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.weights = [], []
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def receive(iterator, **_):
        server.weights.append({name: x.detach().clone() for name, x in iterator})

    for file in (vllm_client, vllm_generation, grpo_trainer):
        file.is_vllm_available = lambda min_version=None: min_version is None
    vllm_client._HAS_STATEFUL_TRAINER_ENGINE, vllm_client.packed_nccl_broadcast_producer = True, receive
    vllm_client.VLLMClient.init_communicator = lambda self, device: None
    return server
