"""The first cause is told from its symptoms. The logs here are model-written."""

import gzip
import io
import random
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.failures.verdict import chunks_of, read_log
from tests.support.logs import ALARMING, buried, verdict_of

OOM = "[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB."
NCCL = "[rank0]:[E302 ProcessGroupNCCL.cpp:6] Watchdog caught collective operation timeout"
ODD = "[rank2]: ZeroDivisionError: division by zero"
PORT = "OSError: [Errno 98] Address already in use"
DNS = "httpx.ConnectError: [Errno -3] Temporary failure in name resolution"
CORE = "RuntimeError: Engine core initialization failed. See root cause above."
DIED = "error[server-died]: the server exited with status 1"
LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-02T10:00:00 DUE TO TIME LIMIT ***"
START = "draftline: job 7_0 starts on n1"
FAR = "\n" * 1000


@pytest.mark.parametrize("line", ALARMING)
def test_a_harmless_line_that_sounds_alarming_has_no_cause(line):
    assert verdict_of(line).cause == "unknown"


@pytest.mark.parametrize(
    ("lines", "cause", "first"),
    [
        ([NCCL], "nccl-timeout", NCCL),
        ([NCCL, OOM], "cuda-oom", OOM),
        ([ODD, FAR, NCCL], "unknown", ODD),
        ([OOM, FAR, LIMIT], "cuda-oom", OOM),
        ([OOM, CORE, DIED], "cuda-oom", OOM),
        ([ODD, CORE], "unknown", ODD),
        ([ODD, CORE, DIED], "server-died", DIED),
        ([DNS, FAR, ODD], "unknown", ODD),
        ([DNS, FAR, LIMIT], "time-limit", LIMIT),
        ([START, PORT, START, ODD], "unknown", ODD),
        ([f"error[model-not-loaded]: cannot load acme/owl: {DNS}"], "network-fault", DNS),
        ([f"error[bad-data]: p.jsonl:3: {OOM}"], "bad-data", OOM),
        (
            ["RuntimeError: PytorchStreamWriter failed writing", "OSError: [Errno 28]"],
            "disk-full",
            "28",
        ),
    ],
)
def test_the_cause_wins_over_what_follows_from_it(lines, cause, first):
    verdict = verdict_of("\n".join(lines))
    assert verdict.cause == cause
    assert first in verdict.clues[0].line.text


def test_the_first_rank_is_named_and_the_others_are_not_repeated():
    verdict = verdict_of("\n".join(OOM.replace("rank5", f"rank{n}") for n in (5, 0, 1, 2)))
    assert (verdict.rank, len(verdict.clues)) == (5, 1)


def test_only_a_transient_failure_with_nothing_lasting_beside_it_is_retried():
    logs = {PORT: True, DNS: True, NCCL: True, OOM: False, ODD: False, f"{PORT}\n{OOM}": False}
    logs["FileNotFoundError: [Errno 2] No such file or directory: 'p.jsonl'"] = False
    assert {log: verdict_of(log).may_retry for log in logs} == logs


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("out of", "\x1b[1;31mout\x1b[0m of").encode(),
        lambda text: text.encode().replace(b"[rank5]", b"\xff\xfe 9%|\xe2\x96\r" * 9 + b"[rank5]"),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(save):
    verdict = read_log(chunks_of(io.BufferedReader(io.BytesIO(save(buried(OOM, 50))))))
    assert [(clue.line.number, clue.line.text) for clue in verdict.clues] == [(51, OOM)]


@given(st.lists(st.integers(0, 4000), max_size=6))
def test_it_does_not_matter_where_the_chunks_end(cuts):
    log = "\n".join([START, PORT, START, *["fine"] * 700, NCCL, OOM, ""]).encode()
    ends = [0, *sorted(cuts), len(log)]
    verdict = read_log(log[start:end] for start, end in pairwise(ends))
    assert (verdict.cause, verdict.clues[0].line.number) == ("cuda-oom", 705)


@pytest.mark.parametrize("ending", [b"\r", b" "])
def test_memory_does_not_grow_with_the_log(ending):
    chance = random.Random(0)
    bar = ("█" * 300 + "\n").encode() * 1000

    def chunks():
        for _ in range(80):
            yield (bar + chance.randbytes(2**16)).replace(b"\n", ending) + ending
        yield f"\n{OOM}".encode()

    tracemalloc.start()
    verdict = read_log(chunks())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert verdict.cause == "cuda-oom"
    assert peak < 32 * 2**20 < 40 * len(bar)
