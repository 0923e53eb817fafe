"""A server that answers in the documented forms of vLLM, SGLang and TensorRT-LLM, with no model.

python stand_in_server.py ENGINE FLAG...

STAND_IN_FAULTS names its misbehaviour, as JSON. It notes each start and request in STAND_IN_NOTES.
"""

import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

END = 1
# Every field of TensorRT-LLM's completion request that concerns us. It refuses unknown ones.
TRTLLM_FIELDS = {"model", "prompt", "max_tokens", "temperature", "top_p", "top_k", "seed"}
TRTLLM_FIELDS |= {"stream", "stream_options", "stop_token_ids", "detokenize"}


def answer_to(prompt, most):
    """Letters of the stand-in tokenizer, then its stop token, unless `most` comes first."""
    whole = [70 + (sum(prompt) + 3 * n) % 20 for n in range(4 + sum(prompt) % 13)] + [END]
    return whole[:most]


def steps_of(tokens, length):
    """Each step accepts one drafted token less than the one before. The last may overshoot."""
    accepted = []
    while sum(accepted) + len(accepted) < len(tokens) - 1:
        accepted.append(length - len(accepted) % (length + 1))
    return accepted


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, engine, words=(), faults=None, notes=None):
        self.engine, self.words, self.faults, self.notes = engine, words, faults or {}, notes
        self.lock, self.asked, self.busy, self.busiest = threading.Lock(), 0, 0, 0
        super().__init__(("127.0.0.1", int(self.flag("--port") or 0)), Handler)

    def flag(self, name):
        return self.words[self.words.index(name) + 1] if name in self.words else None

    @property
    def draft_length(self):
        config = json.loads(self.flag("--speculative-config") or "{}")
        return int(
            config.get("num_speculative_tokens") or self.flag("--speculative-num-steps") or 0
        )

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


def note(file, **facts):
    if file:
        with open(file, "a") as stream:
            stream.write(json.dumps(facts) + "\n")


def starts_in(notes):
    with open(notes) as stream:
        return sum(line.startswith('{"words"') for line in stream)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def say(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def is_allowed(self):
        key = self.server.faults.get("key")
        if key and self.headers["Authorization"] != f"Bearer {key}":
            return self.say(401, {"error": "Unauthorized"})
        return True

    def do_GET(self):
        if self.is_allowed():
            names = self.server.faults.get("models", ["served"])
            adapters = self.server.faults.get("adapters", [])
            listed = [{"id": name} for name in names]
            of_adapter = {"parent": names[0], "owned_by": self.server.faults.get("owner")}
            listed += [{"id": name} | of_adapter for name in adapters]
            self.say(200, {"data": listed})

    def do_POST(self):
        server, faults = self.server, self.server.faults
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize" and "tokens" in faults:
            return self.say(200, {"tokens": faults["tokens"]})
        if (server.engine, self.path) == ("sglang", "/v1/chat/completions"):
            note(server.notes, body=body)
            *_, last = self.sglang(body, answer_to(body["input_ids"], body["max_tokens"]))
            choice = {"response_token_ids": last["output_ids"], "meta_info": last["meta_info"]}
            return self.say(200, {"choices": [choice]})
        if self.path != ("/generate" if server.engine == "sglang" else "/v1/completions"):
            return self.say(404, {"detail": "Not Found"})
        with server.lock:
            server.asked, server.busy = server.asked + 1, server.busy + 1
            server.busiest, number = max(server.busiest, server.busy), server.asked
            note(server.notes, body=body)
        # The first server that a test starts may be slower than the later ones.
        is_slow = "first_seconds" in faults and server.notes and starts_in(server.notes) == 1
        time.sleep(faults["first_seconds"] if is_slow else faults.get("seconds", 0))
        with server.lock:
            server.busy -= 1
        if body.get("logprobs") and "scores" in faults:
            best = {f"token_id:{token}": score for token, score in faults["scores"].items()}
            return self.say(200, {"choices": [{"logprobs": {"top_logprobs": [best]}}]})
        return self.misbehave(body, number) or self.stream(body, number)

    def misbehave(self, body, number):
        faults = self.server.faults
        if number > faults.get("dies_after", number):
            print("(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] RuntimeError: CUDA error: x")
            print("vllm.v1.engine.exceptions.EngineDeadError: See stack trace above", flush=True)
            os._exit(1)
        if self.server.engine == "trtllm" and set(body) - TRTLLM_FIELDS:
            self.say(400, {"error": "Extra inputs are not permitted"})
        elif len(body.get("prompt", ())) > faults.get("longest", 2**31):
            self.say(400, {"error": {"message": "This model's maximum context length is 9 tokens"}})
        elif status := faults.get("status", {}).get(str(number), faults.get("always")):
            self.say(status, {"error": {"message": "not now"}})
        else:
            return False
        return True

    def stream(self, body, number):
        asked = body.get("sampling_params", body)
        prompt = body.get("prompt") or body["input_ids"]
        tokens = answer_to(prompt, asked.get("max_tokens") or asked["max_new_tokens"])
        if self.server.draft_length and "drafted_start" in self.server.faults:
            tokens[0] = self.server.faults["drafted_start"]
        events = list(getattr(self, self.server.engine)(body, tokens))
        if number in self.server.faults.get("cut", ()):
            events = events[:1]
        if number in self.server.faults.get("error_in_stream", ()):
            events[1:] = [{"error": {"message": "oops", "code": 500}}]
        self.send_response(200)
        self.end_headers()
        for event in events:
            self.wfile.write(f"data: {json.dumps(event)}\r\n\r\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def completions(self, tokens, choice):
        for at, token in enumerate(tokens, 1):
            ending = None if at < len(tokens) else "stop" if token == END else "length"
            yield {"choices": [choice(token) | {"finish_reason": ending}]}

    def vllm(self, body, tokens):
        yield from self.completions(tokens, lambda token: {"token_ids": [token], "text": "?"})
        if length := self.server.draft_length:
            accepted = steps_of(tokens, length * (not self.server.faults.get("useless")))
            yield {
                "choices": [],
                "metrics": {"speculative_decoding": {"per_step_accepted": accepted}},
            }

    def text_only(self, body, tokens):
        letters = self.server.faults["letters"]
        return self.completions(tokens, lambda token: {"text": letters.get(token, "")})

    def trtllm(self, body, tokens):
        """It trims the stop token."""
        gives_ids = body.get("detokenize") is False
        return self.completions(tokens, lambda t: {"token_ids": [t] * (gives_ids and t != END)})

    def sglang(self, body, tokens):
        new_only = "--incremental-streaming-output" in self.server.words
        accepted = steps_of(tokens, length) if (length := self.server.draft_length) else []
        for at in range(1, len(tokens) + 1):
            facts = {"completion_tokens": at, "finish_reason": None}
            if at == len(tokens):
                stop = {"type": "stop", "matched": END}
                facts["finish_reason"] = stop if tokens[-1] == END else {"type": "length"}
                facts["spec_correct_drafts_histogram"] = [
                    accepted.count(n) for n in range(length + 1)
                ]
            yield {"output_ids": tokens[at - 1 if new_only else 0 : at], "meta_info": facts}


def _engine_variables():
    prefixes = ("VLLM_", "SGLANG_", "SLURM_", "PMIX_")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def main(engine):
    words, faults = sys.argv[1:], json.loads(os.environ.get("STAND_IN_FAULTS", "{}"))
    # Real engines have workers, which a server that dies leaves behind.
    subprocess.Popen(["sleep", "600"])
    note(os.environ["STAND_IN_NOTES"], words=words, environment=_engine_variables())
    if "--headless" in words and "worker_dies" in faults:
        sys.exit("RuntimeError: no such device")
    if "at_start" in faults:
        sys.exit(faults["at_start"])
    time.sleep(600 * ("--headless" in words or "hangs" in faults))
    Server(engine, words, faults, os.environ["STAND_IN_NOTES"]).serve_forever()
