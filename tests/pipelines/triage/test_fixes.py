"""The setting that `triage` proposes reaches the job. The failures are staged in a run's folder."""

import pytest

from pipelines.checks.review import destination_of, review_file
from pipelines.runs import status as statuses
from pipelines.runs.record import Attempt
from pipelines.runs.stored_recipe import review_run
from pipelines.runs.submit import create_folder, new_run
from pipelines.triage.diagnosis import diagnose
from slurm_factory.executors import Seen
from tests.support.recipes import EAGLE3, LISTS, checkpoint

SWEEP = "  task_3: {args: {concurrency: [1, 32, 64]}}\n"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB."
KV = (
    "ValueError: To serve at least one request with the model's max seq len (131072), more is "
    "needed. Based on the available memory, the estimated maximum model length is {}."
)
HEADS = "ValueError: Total number of attention heads (9) must be divisible by tensor parallel size"
CODE = "error[model-not-loaded]: The repository contains custom code which must be executed"


@pytest.fixture
def failed(tmp_path, monkeypatch):
    """A Slurm run whose tasks succeeded up to one that left this log."""

    def stage(recipe, number, log, *overrides, phase="working", seen=None):
        (tmp_path / "recipe.yaml").write_text(recipe)
        words = [f"job_dir={tmp_path}", *overrides]
        file = str(tmp_path / "recipe.yaml")
        plan = review_file(file, words, None, lambda r: destination_of(r, "slurm", "1")).plan
        run = new_run(plan)
        create_folder(run, plan)
        for task in run.record.tasks:
            task.attempts = [
                Attempt(number=1, job_id=task.name, array="0", elements="0", submitted="")
            ]
        run.write({f"logs/task_{number}.1.0.log": log.encode()})
        files = {f"state/task_{n}.1.0.exit": b"0\n" for n in range(number)}
        state = {"exit": b"1\n", "started": b"", "progress": b'{"phase": "%b"}' % phase.encode()}
        files |= {f"state/task_{number}.1.0.{what}": text for what, text in state.items()}
        sightings = {(f"task_{number}", 0): seen} if seen else {}
        monkeypatch.setattr(statuses, "_sightings", lambda *_: (sightings, files))
        diagnosis = diagnose(statuses.read_status(run))
        return diagnosis, review_run(run, diagnosis.resume).plan.tasks[number]

    return stage


@pytest.mark.parametrize(
    ("recipe", "number", "log", "phase", "option", "value"),
    [
        (EAGLE3, 0, OOM, "working", "batch_size", 16),
        (EAGLE3 + SWEEP, 3, OOM, "working", "concurrency", [1, 32]),
        (EAGLE3, 1, OOM, "working", "batch_tokens", 8192),
        (LISTS, 0, OOM, "loading", "tensor_parallel_size", 4),
        (LISTS, 0, OOM, "working", "gpu_memory_utilization", 0.8),
        (LISTS, 1, KV.format(9000), "loading", "max_model_len", 2048),
        (LISTS, 0, KV.format(900), "loading", "tensor_parallel_size", 4),
        (LISTS, 0, HEADS, "loading", "tensor_parallel_size", 1),
        (EAGLE3, 3, CODE, "loading", "trust_remote_code", True),
        (LISTS, 3, CODE, "loading", "trust_remote_code", True),
        (LISTS, 2, "error[loss-not-finite]: nan", "working", "training.learning_rate", 4e-5),
    ],
)
def test_an_option_is_mended_in_either_form_of_recipe(
    failed, recipe, number, log, phase, option, value
):
    assert failed(recipe, number, log, phase=phase)[1].value(option) == value


def test_a_smaller_training_batch_keeps_the_rows_of_a_step(failed):
    task = failed(EAGLE3, 2, OOM, "pipeline.task_2.args.training.train_bs=6")[1]
    assert task.value("training.per_device_train_batch_size") == 1
    assert task.value("training.gradient_accumulation_steps") == 6


def test_nothing_is_proposed_that_the_dry_run_would_refuse(failed):
    heads = ["model.attention_heads=6", "model.hidden_size=768"]
    assert failed(LISTS, 0, OOM, *heads, phase="loading")[0].resume == []


@pytest.mark.parametrize(
    ("state", "log", "cause", "setting", "value"),
    [
        ("TIMEOUT", "", "time-limit", "time", "08:00:00"),
        ("TIMEOUT", OOM, "cuda-oom", "time", "04:00:00"),
        ("OUT_OF_MEMORY", "", "host-oom", "mem", "0"),
        (
            "NODE_FAIL",
            "srun: error: Node failure on n7",
            "node-failure",
            "sbatch_args",
            {"exclude": "n7"},
        ),
        ("FAILED", "error[stalled]: no progress", "stalled", "stall_minutes", 60),
    ],
)
def test_slurms_state_counts_unless_the_log_shows_an_earlier_cause(
    failed, state, log, cause, setting, value
):
    seen = Seen("failed", slurm_state=state)
    diagnosis, task = failed(EAGLE3, 0, log, "pipeline.slurm_config.mem=9G", seen=seen)
    assert (diagnosis.case.cause, getattr(task.source.slurm, setting)) == (cause, value)


@pytest.mark.parametrize(("typed", "meant"), [("olw-7b-chat", "owl-7b-chat"), ("owl-8b-chat", "")])
def test_a_misspelt_model_is_corrected_but_never_to_another_size(failed, tmp_path, typed, meant):
    checkpoint(tmp_path / "models/owl-7b-chat")
    model = f"pipeline.global_vars.hf_model={tmp_path}/models/{typed}"
    task = failed(EAGLE3, 0, "error[model-not-found]: no folder", model)[1]
    assert task.value("model") == (f"{tmp_path}/models/{meant}" if meant else "PATH_OR_HUB_ID")


@pytest.mark.parametrize(("module", "packages"), [("datasets", ["datasets"]), ("my_tools", [])])
def test_only_a_package_whose_name_is_known_is_added(failed, module, packages):
    task = failed(EAGLE3, 0, f"ModuleNotFoundError: No module named '{module}'")[1]
    assert task.source.settings.reqs == packages
