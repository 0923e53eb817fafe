"""The setting that `triage` proposes reaches the job. The failures are staged in a run's folder."""

import pytest

from common.failures.catalogue import modes_and_variants
from pipelines.checks.gpus import flags_of
from pipelines.checks.review import destination_of, review_file
from pipelines.cli.render.verdict import verdict_json, verdict_lines
from pipelines.runs import status as statuses
from pipelines.runs.record import Attempt
from pipelines.runs.stored_recipe import review_run
from pipelines.runs.submit import create_folder, new_run
from pipelines.triage.diagnosis import diagnose
from slurm_factory.executors import Seen
from slurm_factory.slurm import SlurmExecutor
from tests.support.recipes import EAGLE3, LISTS, checkpoint

SWEEP = "  task_3: {args: {concurrency: [1, 32, 64]}}\n"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB."
KV = (
    "ValueError: To serve at least one request with the model's max seq len (131072), more is "
    "needed. Based on the available memory, the estimated maximum model length is {}."
)
HEADS = "ValueError: Total number of attention heads (9) must be divisible by tensor parallel size"
CODE = "error[model-not-loaded]: The repository contains custom code which must be executed"
MAMBA = (
    "ValueError: max_num_seqs (64) exceeds available Mamba cache blocks (37). Please lower "
    "max_num_seqs to at most 37 or increase gpu_memory_utilization."
)
DRAFT_CONTEXT = "Assertion `index out of bounds: 0 <= tmp16 < 2048` failed."
TOO_LONG = (
    "Value error, User-specified max_model_len (65536) is greater than the derived max_model_len "
    "(max_position_embeddings=32768.0 or model_max_length=None in model's config.json)."
)
NO_EAGLE3 = "RuntimeError: Model does not support EAGLE3 interface"
ON_VLLM = EAGLE3.replace("engine: hf", "engine: vllm")


@pytest.fixture
def failed(tmp_path, monkeypatch):
    """A Slurm run whose tasks succeeded up to one that left this log."""

    def stage(recipe, number, log, *overrides, phase="working", seen=None, cluster=None):
        (tmp_path / "recipe.yaml").write_text(recipe)
        words = [f"job_dir={tmp_path}", *overrides]
        file = str(tmp_path / "recipe.yaml")
        plan = review_file(file, words, cluster, lambda r: destination_of(r, "slurm", "1")).plan
        run = new_run(plan)
        create_folder(run, plan)
        run.save()
        for task in run.record.tasks:
            task.attempts = [
                Attempt(number=1, job_id=task.name, array="0", elements="0", submitted="")
            ]
        run.write({f"logs/task_{number}.1.0.log": log.encode()})
        files = {f"state/task_{n}.1.0.exit": b"0\n" for n in range(number)}
        state = {"exit": b"1\n", "started": b"", "progress": b'{"phase": "%b"}' % phase.encode()}
        files |= {f"state/task_{number}.1.0.{what}": text for what, text in state.items()}
        sightings = {(f"task_{number}", 0): seen} if seen else {}
        run.write(files)
        monkeypatch.setattr(SlurmExecutor, "poll", lambda *_: sightings)
        monkeypatch.setattr(SlurmExecutor, "recall", lambda *_: {})
        diagnosis = diagnose(statuses.read_status(run))
        return diagnosis, review_run(run, diagnosis.resume or []).plan.tasks[number]

    return stage


@pytest.mark.parametrize(
    ("recipe", "number", "log", "phase", "option", "value"),
    [
        (EAGLE3, 0, OOM, "working", "batch_size", 16),
        (EAGLE3 + SWEEP, 3, OOM, "working", "concurrency", [1, 32]),
        (EAGLE3, 1, OOM, "working", "batch_tokens", 8192),
        (LISTS, 0, OOM, "loading", "tensor_parallel_size", 4),
        (LISTS, 0, OOM, "working", "gpu_memory_utilization", 0.82),
        (LISTS, 1, KV.format(9000), "loading", "max_model_len", 2048),
        (LISTS, 0, KV.format(900), "loading", "tensor_parallel_size", 4),
        (LISTS, 0, HEADS, "loading", "tensor_parallel_size", 1),
        (LISTS, 0, MAMBA, "loading", "max_num_seqs", 37),
        (LISTS, 3, DRAFT_CONTEXT, "working", "max_model_len", 2048),
        (LISTS, 0, TOO_LONG, "loading", "max_model_len", 32768),
        (EAGLE3, 3, CODE, "loading", "trust_remote_code", True),
        (LISTS, 3, CODE, "loading", "trust_remote_code", True),
        (LISTS, 2, "error[loss-not-finite]: nan", "working", "training.learning_rate", 4e-5),
    ],
)
def test_an_option_is_fixed_in_either_form_of_recipe(
    failed, recipe, number, log, phase, option, value
):
    assert failed(recipe, number, log, phase=phase)[1].value(option) == value


def test_a_smaller_training_batch_keeps_the_rows_of_a_step(failed):
    task = failed(EAGLE3, 2, OOM, "pipeline.task_2.args.training.train_bs=6")[1]
    assert task.value("training.per_device_train_batch_size") == 1
    assert task.value("training.gradient_accumulation_steps") == 6


def test_nothing_is_proposed_that_the_dry_run_would_refuse(failed):
    heads = ["model.attention_heads=6", "model.hidden_size=768"]
    assert failed(LISTS, 0, OOM, *heads, phase="loading")[0].resume is None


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


def example_of(proposal):
    return next(mode.example for mode in modes_and_variants() if mode.proposal == proposal)


@pytest.mark.parametrize("recipe", [ON_VLLM, LISTS])
def test_a_flag_that_the_engine_refuses_is_taken_out_or_respelt(failed, recipe):
    log = "vllm: error: unrecognized arguments: --owl-mode --kv-cache-dtpe fp8"
    flags = ["pipeline.engine_args.owl-mode=true", "pipeline.engine_args.kv-cache-dtpe=fp8"]
    fixed = flags_of(failed(recipe, 0, log, *flags)[1])
    assert fixed.value("kv_cache_dtype") == "fp8"
    assert not fixed.names & {"owl_mode", "kv_cache_dtpe"}


def test_an_attention_backend_that_does_not_fit_is_left_to_the_engine(failed):
    flag = "pipeline.engine_args.attention-backend=FLASH_ATTN"
    diagnosis, task = failed(ON_VLLM, 0, example_of("default-attention"), flag)
    assert "attention_backend" not in flags_of(task).names
    assert [word.split(".")[1] for word in diagnosis.resume] == ["task_0", "task_1", "task_3"]


@pytest.mark.parametrize("number", [1, 3])
def test_an_engine_that_lacks_eagle3_gives_way_to_transformers(failed, number):
    assert failed(ON_VLLM, number, NO_EAGLE3)[1].engine == "hf"


def test_a_class_that_gives_too_few_states_is_replaced(failed):
    _, task = failed(ON_VLLM, 1, example_of("generic-class"), "model.type=deepseek_v32")
    assert "DeepseekV3ForCausalLM" in flags_of(task).text("model_class_overrides")


@pytest.mark.parametrize(
    ("proposal", "name", "start"),
    [
        ("short-temporary-folder", "TMPDIR", "/tmp"),
        ("caches-on-the-node", "TRITON_CACHE_DIR", "/tmp/draftline-"),
        ("name-the-interface", "NCCL_SOCKET_IFNAME", "INTERFACE_NAME"),
    ],
)
@pytest.mark.parametrize("recipe", [ON_VLLM, LISTS])
def test_a_fault_of_the_node_is_fixed_by_a_variable(failed, recipe, proposal, name, start):
    assert failed(recipe, 1, example_of(proposal))[1].environment[name].text.startswith(start)


def test_what_a_job_inherits_from_the_login_node_is_turned_off(failed):
    config = failed(EAGLE3, 0, example_of("nodes-own-limits"))[1].source.slurm
    assert config.sbatch_args == {"propagate": "NONE"}
    given = "pipeline.slurm_config.srun_args=--mpi=none"
    config = failed(EAGLE3, 0, example_of("no-cpu-binding"), given)[1].source.slurm
    assert config.srun_args == ["--mpi=none", "--cpu-bind=none"]


def test_a_setting_that_the_job_already_had_is_not_proposed(failed):
    had = "pipeline.environment.TMPDIR=/tmp"
    assert failed(EAGLE3, 0, example_of("short-temporary-folder"), had)[0].resume is None


@pytest.mark.parametrize(
    ("longest", "time", "requeues"), [("6:00:00", "06:00:00", 20), ("4:00:00", "04:00:00", 40)]
)
def test_no_time_past_the_partitions_limit_is_proposed(failed, tmp_path, longest, time, requeues):
    (tmp_path / "site.yaml").write_text(f"max_time: '{longest}'")
    seen = Seen("failed", slurm_state="TIMEOUT")
    config = failed(EAGLE3, 0, "", seen=seen, cluster=str(tmp_path / "site.yaml"))[1].source.slurm
    assert (config.time, config.max_requeues) == (time, requeues)


def test_an_unchanged_resume_is_offered_only_where_it_may_help(failed):
    for mode in modes_and_variants():
        diagnosis, _ = failed(ON_VLLM, 3, mode.example)
        said = verdict_json(diagnosis, "RUN")
        assert bool(said["command"]) == (said["retry"] or bool(said["overrides"])), mode.id
        shown = "\n".join(verdict_lines(diagnosis, "RUN"))
        assert ("resume RUN" in shown) == bool(said["command"]), mode.id
