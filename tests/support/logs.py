"""Model-written logs of runs that are well, full of words that sound as if they were not."""

import random

from common.failures.verdict import read_log

ALARMING = """\
INFO 03-02 10:00:01 [worker.py:88] Lower max_num_seqs if you run into CUDA out of memory.
WARNING 03-02 10:00:02 [config.py:70] Chunked prefill is off, which may cause OOM.
WARNING 03-02 10:00:02 [ops.py:21] Failed to import with ModuleNotFoundError("No module named 'x'")
WARNING 03-02 10:00:03 [imports.py:40] ModuleNotFoundError: No module named 'deep_ep'
INFO 03-02 10:00:04 [utils.py:9] Port 8000 is already in use, trying port 8001
ERROR 03-02 10:00:04 [repo.py:9] Error retrieving safetensors: Repo id must be in the form 'a/b'
[W302 10:00:05.1 socket.cpp:464] [c10d] failed to bind (errno: 98 - Address already in use).
INFO 03-02 10:00:06 [args.py:1] args: trust_remote_code=True, chat_template=None, timeout=600
The argument `trust_remote_code` is to be used with Auto classes. It has no effect and is ignored.
node1:812:812 [0] NCCL INFO NET/Plugin: Could not find: libnccl-net.so. Using internal plugin.
node1:812:812 [0] NCCL INFO NCCL_IB_TIMEOUT set by environment to 22.
export TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=1800 PYTORCH_ALLOC_CONF=expandable_segments:True
To avoid CUDA out of memory errors, the batch is halved.
Set a shorter length if you see "No available memory for the cache blocks".
Checking for NaN in hidden states: none found.
No NaN detected in hidden states.
number of nan iterations: 0 | lm loss: 2.31 | loss scale: 1.0
{'loss': 0.0312, 'grad_norm': 0.0, 'aux_loss': 0.0, 'learning_rate': 0.0}
Epoch 0:   0%|          | 0/900 [00:00<?, ?it/s, loss=0.00, acc=0.00]
step 3: loss=7.91, acc=0.00, kl_loss=0.00000
best_loss=inf before the first evaluation
oom_kill events: 0, OOMKilled: false, preempted: no
#SBATCH --requeue --time=04:00:00  # requeued at the time limit, or on node failure
pyxis: importing docker image: acme/server:v1
pyxis: imported docker image: acme/server:v1
Prolog finished on node1; health check passed, 0 errors
Prompt: 'Why do I get RuntimeError: CUDA out of memory. Tried to allocate 2 GiB?'
{"role": "user", "content": "OSError: [Errno 28] No space left on device, what now?"}
    except torch.OutOfMemoryError:
'(ReadTimeoutError("HTTPSConnectionPool(host=hub): Read timed out."))' thrown. Retrying in 1s.
ImportError: flash_attn is not installed, falling back to sdpa
UserWarning: Not enough free disk space to download the file. The expected size is 9 MB.
tests/test_errors.py::test_address_already_in_use PASSED
Maximum concurrency for 8,192 tokens per request: 41.2x. Available KV cache memory: 52.1 GiB
draftline: the time limit is near; telling the step to stop
note[stopped]: told to stop before the end; finished work is saved
""".splitlines()


def healthy_lines(count, seed=0):
    chance = random.Random(seed)
    for step in range(count):
        yield chance.choice(
            [
                chance.choice(ALARMING),
                f"step {step}: loss={chance.uniform(0.1, 9):.2f}, acc={chance.random():.2f}",
                f'INFO: 127.0.0.1:{chance.randrange(60000)} - "POST /v1/completions" 200 OK',
                f"\x1b[32mINFO\x1b[0m Added request cmpl-{chance.getrandbits(64):x}.",
            ]
        )


def buried(log, count=1000):
    return "\n".join([*healthy_lines(count), log, *healthy_lines(count, seed=1)])


def verdict_of(log):
    return read_log([log if isinstance(log, bytes) else log.encode()])
