"""Failures of the Hub, from its real clients to the exit status and the catalogue's verdict."""

import pytest

from common.failures.verdict import read_log
from common.generation.commits import pinned_rows
from common.hub import transient_reason
from common.runtime.context import JobContext
from common.runtime.lifecycle import exit_status_of
from common.targets.target import Target
from tests.support.hub import HANG_UP

ROWS = b'{"prompt": "Why?"}\n{"prompt": "How?"}\n'
READERS = {
    "data set": lambda: list(pinned_rows("acme/chat", None, None)),
    "file": lambda: list(pinned_rows("acme/chat/train.jsonl", None, None)),
    "config": lambda: Target("acme/owl").config,
    "checkpoint": lambda: Target("acme/owl").folder(),
}


@pytest.fixture
def ending(hub, tiny_model, capsys):
    """Gives the exit status of a step that does some work, its verdict and its log."""
    hub.push("acme/chat", {"README.md": b"# Chat\n", "train.jsonl": ROWS})
    hub.push("acme/owl", {file.name: file.read_bytes() for file in tiny_model.iterdir()})

    def run(work):
        status = exit_status_of(JobContext(), work)
        log = "".join(capsys.readouterr())
        return status, read_log([log.encode()]), log

    return run


def assert_is_retried(status, verdict, log):
    assert (status, verdict.cause, verdict.may_retry) == (75, "network-fault", True), log


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("fault", [429, 500, 503, HANG_UP])
def test_a_hub_that_is_busy_or_down_has_the_job_retried(hub, ending, reader, fault):
    hub.fault = lambda request: fault
    assert_is_retried(*ending(READERS[reader]))
    hub.fault = lambda request: None
    assert ending(READERS[reader])[0] == 0


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("fault", [401, 403, 404])
def test_a_refusal_is_a_lasting_error_that_names_its_status(hub, ending, reader, fault):
    hub.fault = lambda request: fault
    status, verdict, log = ending(READERS[reader])
    assert (status, verdict.may_retry) == (1, False)
    assert f"answered {fault}. Check the name" in log


@pytest.mark.parametrize("request_part", ["/api/", "/tree/", "train.jsonl"])
def test_a_limit_that_starts_in_the_middle_of_a_data_set_is_retried(hub, ending, request_part):
    hub.fault = lambda request: 429 if request_part in request else None
    assert_is_retried(*ending(READERS["data set"]))


@pytest.mark.parametrize(
    ("file", "load"),
    [
        ("chat_template.jinja", lambda target: target.chat_template),
        ("tokenizer_config.json", lambda target: target.tokenizer),
        ("generation_config.json", lambda target: target.file("generation_config.json")),
        ("model.safetensors", lambda target: target.load_model()),
    ],
)
def test_a_models_file_behind_a_limit_is_not_taken_for_absent(hub, ending, file, load):
    hub.fault = lambda request: 429 if request.endswith(file) else None
    assert_is_retried(*ending(lambda: load(Target("acme/owl"))))
    hub.fault = lambda request: None
    assert load(Target("acme/owl"))


@pytest.mark.parametrize("request_part", ["/", "/api/", "model.safetensors"])
def test_a_checkpoint_of_which_the_cache_has_a_part_is_not_taken_for_whole(
    hub, ending, request_part
):
    assert Target("acme/owl").config
    hub.fault = lambda request: 429 if request_part in request else None
    assert_is_retried(*ending(READERS["checkpoint"]))


def test_a_checkpoint_in_the_cache_needs_no_hub(hub, ending):
    Target("acme/owl").folder()
    hub.fault = lambda request: HANG_UP
    assert Target("acme/owl").load_model()
    assert Target("acme/owl").file("absent.json") is None


def test_offline_mode_is_not_retried(ending, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for reader in READERS.values():
        status, verdict, _ = ending(reader)
        assert (status, verdict.may_retry) == (1, False)


def test_the_status_of_a_xet_transfer_is_read_from_its_text():
    text = "CAS service error : Reqwest Error: HTTP status {} error ({}), domain: no-url"
    assert "503" in transient_reason(RuntimeError(text.format("server", "503 Unavailable")))
    assert transient_reason(RuntimeError(text.format("client", "403 Forbidden"))) is None
