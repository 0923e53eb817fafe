"""Each kind of mistake, in several forms: one edit of a sound recipe, and its finding."""

import pytest

from tests.support.recipes import EAGLE3, LISTS, codes, dry_run, not_checked

E, W = "error", "warning"
TOKEN = "hf_" + "a1B2" * 9
# The text to replace, its replacement, the severity, the code, and a word of the message or fix.
EDITS = [
    ("global_vars.target", "global_vars.targte", E, "unresolved-variable", "mean target"),
    ("acme/prompts", "<<env.NO_SUCH_THING>>", E, "unresolved-variable", "NO_SUCH_THING"),
    ("vllm/query.sh", "vllm/querry.sh", E, "missing-script", "common/vllm/query.sh"),
    ("common/eagle3/train", "common/eagle/train", E, "missing-script", "eagle3/train_eagle"),
    ("--max-seq-len 2048", "--tp 8", E, "gpus-too-few", "nodes=2"),
    ("--engine VLLM", "--engine SGLANG --tp_size=5", E, "gpus-too-few", "5 GPUs"),
    ("--max-num-seqs 64", "-pp 4", E, "gpus-too-few", "8 GPUs"),
    ("--max-num-seqs 64", "--data-parallel-size 3", E, "gpus-too-few", "6 GPUs"),
    ("--engine VLLM", "--engine VLLM --ep_size 2", E, "bad-parallel-size", "experts"),
    ("--data acme", "--dta acme", E, "unknown-argument", "mean --data"),
    ("--mtbench", "--mt-bench", E, "unknown-argument", "mean --data"),
    ("--max-seq-len 2048", "--max-model-len 9", E, "unknown-argument", "engine_args"),
    ("training.lr", "lr", E, "unknown-argument", "training.learning_rate"),
    ("training.lr", "eagle.ttt_steps", E, "unknown-argument", "eagle_ttt_steps"),
    ("--max-num-seqs", "--max-num-seq", W, "suspicious-flag", "--max-num-seqs"),
    ("--tensor-parallel-size", "--tensor-paralel-size", W, "suspicious-flag", "-parallel-size"),
    ("--max-num-seqs", "--num-samples", W, "suspicious-flag", "after `--`"),
    ("--max-num-seqs 64", "--gpu-memory-utilization 90", E, "bad-argument", "equal to 1"),
    ("--max-num-seqs 64", "--max-num-seqs lots", E, "bad-argument", "lots"),
    ("--max-num-seqs 64", "--tp 4", W, "repeated-argument", "twice"),
    ("lr=2e-4", "lr=fast", E, "bad-argument", "learning_rate"),
    ("--max-seq-len 2048", "--max-seq-len", E, "bad-argument", "needs a value"),
    ("--max-seq-len 2048", "--max-seq-len 2.5", E, "bad-argument", "integer"),
    ("--max-seq-len 2048", "--aux-layers egle", E, "bad-argument", "mean eagle"),
    ("--engine VLLM", "--engine SGLANK", E, "bad-argument", "SGLANG"),
    ("--engine VLLM", "--speculative_algorithm EAGLE", E, "bad-argument", "EAGLE3"),
    ("--data acme/prompts", "--data 'acme", E, "syntax", "quote"),
    ("  container:", "  contianer:", E, "unknown-key", "mean container"),
    ("  task_3:", "  task3:", E, "unknown-key", "task_3"),
    ("  environment:", "  enviroment:", E, "unknown-key", "mean environment"),
    ("  container:", "  gpus_per_node:", E, "duplicate-key", "gpus_per_node"),
    ("gpus_per_node: 4", "gpus_per_node: four", E, "bad-value", "whole number"),
    ("gpus_per_node: 4", "nodes: -1", E, "bad-value", "nodes"),
    ("gpus_per_node: 4", "time: 4h", E, "bad-value", "HH:MM:SS"),
    ("gpus_per_node: 4", "mem: lots", E, "bad-value", "200G"),
    ("gpus_per_node: 4", "array: 7-0", E, "bad-value", "backwards"),
    ("gpus_per_node: 4", "array: 0-1", E, "array-not-allowed", "train"),
    ("gpus_per_node: 4", "time: 4:00", W, "suspicious-value", "4 minutes"),
    ("gpus_per_node: 4", "mem: 200", W, "suspicious-value", "200G"),
    ("gpus_per_node: 4", "nodes: 3", W, "idle-nodes", "fills only"),
    ("script: common/eagle3/train_eagle.sh", "inline: ls", E, "script-or-inline", "args"),
    ("input-data /scratchspace/chats", "input-data /scratchspace", E, "input-not-written", "chats"),
    ("path=/scratchspace/dump", "path=/scratchspace/dump2", E, "input-not-written", "dump?"),
    ("acme/prompts", "/scratchspace/export", E, "input-not-written", "only later"),
    ("path=/scratchspace/dump", "path=/scratchspace/chats/", E, "wrong-input-kind", "task_0"),
    ("dir /scratchspace/export", "dir /scratchspace/fit", E, "wrong-input-kind", "export"),
    ("path=/scratchspace", "path=/scratchpace", W, "unused-output", "/scratchspace/dump"),
    ("--engine VLLM", "--model other/owl-7b", W, "model-mismatch", "acme/owl-7b"),
    ("gpus_per_node: 4", "gpu_per_node: null", E, "unknown-key", "gpus_per_node"),
    ("script: common/eagle3/train_eagle.sh", "nodes: 2", E, "unknown-key", "slurm_config"),
    ("/scratchspace/fit", "/scratchspace/./dump/", E, "output-clash", "task_1"),
    ("--engine VLLM", "--save_dir /scratchspace/fit", E, "output-clash", "task_2"),
    ("training.lr=2e-4", "model.model_name_or_path=acme/owl-9b", E, "model-mismatch", "owl-7b"),
    ("training.lr=2e-4", "model.model_name_or_path=a/owl-7b-FP8", W, "model-mismatch", "owl-7b"),
    ("--engine VLLM", "--model acme/owl-7b-base", E, "model-mismatch", "task_2"),
    ("--max-seq-len 2048", "--aux-layers dflash", E, "algorithm-mismatch", "dflash"),
    ("--engine VLLM", "--speculative_algorithm DFLASH", E, "algorithm-mismatch", "eagle3"),
    ("lr=2e-4", "training_seq_len=1024", W, "length-mismatch", "cuts samples at 1024"),
    ("lr=2e-4", "training_seq_len=4096", W, "length-mismatch", "cuts samples at 2048"),
    ("v0.32.0", "v0.15.1", E, "container-version", "0.32"),
    ("v0.32.0", "latest", W, "container-unpinned", "latest"),
    (":v0.32.0", "", W, "container-unpinned", "pinned"),
    ("vllm/vllm-openai:v0.32.0", "lmsysorg/sglang:v0.5.5", E, "container-lacks-engine", "vLLM"),
    (
        "vllm/vllm-openai:v0.32.0",
        "nvcr.io#nvidia/pytorch:25.01",
        E,
        "container-lacks-engine",
        "vLLM",
    ),
    ("acme/prompts", f"acme/prompts {TOKEN}", E, "secret-in-recipe", "<<env.HF_TOKEN>>"),
    ("--max-num-seqs 64", "--api-key hunter2hunter2", W, "secret-in-recipe", "API_KEY"),
    ("- HF_MODEL_CKPT", "- HF_MODEL_CKP", W, "suspicious-variable", "HF_MODEL_CKPT"),
]


@pytest.mark.parametrize(("old", "new", "severity", "code", "word"), EDITS)
def test_a_mistake_is_found_at_its_line(tmp_path, old, new, severity, code, word):
    assert LISTS.count(old) == 1
    line = LISTS[: LISTS.index(old)].count("\n") + 1
    found = [
        (finding["severity"], finding["code"], finding["line"])
        for finding in dry_run(tmp_path, LISTS.replace(old, new))["findings"]
        if word in finding["message"] + finding["fix"]
    ]
    assert (severity, code, line) in found


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("task_1.environment.HF_MODEL_CKPT=null", (E, "missing-argument")),
        ("task_2.args.data.offline_data_path=null", (E, "missing-argument")),
        ("task_3.args.draft_model_dir=null", (E, "missing-argument")),
        ("task_0.args=[--data a/b, --save /scratchspace/chats]", (E, "missing-separator")),
        ("task_3.slurm_config.array=1,3", (E, "array-not-allowed")),
        ("task_2.slurm_config={nodes: 3, segment: 2}", (E, "bad-value")),
        ("task_4.args=[a]", (E, "script-or-inline")),
        ("task_0.reqs_file=none.txt", (E, "missing-file")),
        ("task_1.skip=true", (E, "input-not-written")),
        ("task_0.args.model=acme/cat-1b", (E, "model-mismatch")),
        ("task_2.args.--config=a/speculative_decoding/dflash.yaml", (E, "algorithm-mismatch")),
        ("task_0.args.max-total-length=4096", (W, "length-mismatch")),
        ("task_1.engine_args.max-model-len=1k", (W, "length-mismatch")),
        ("task_1.environment.TRUST_REMOTE_CODE=1", (W, "remote-code")),
        ("task_2.args.model.trust_remote_code=true", (W, "remote-code")),
        ("task_1.script=common/eagle3/dump_offline_data.sh", (W, "container-lacks-engine")),
        ("task_3={args: {engine: HF}, slurm_config: {nodes: 2}}", (W, "one-node-engine")),
        ("environment.WANDB_API_KEY=0123456789abcdef", (W, "secret-in-recipe")),
        ("environment.PROXY=http://me:hunter22@proxy.example", (W, "secret-in-recipe")),
        ("global_vars.targets=x", (W, "unused-variable")),
    ],
)
def test_a_mistake_gives_its_finding_and_no_other(tmp_path, override, expected):
    assert codes(dry_run(tmp_path, LISTS, f"pipeline.{override}")) == [expected]


@pytest.mark.parametrize(
    "override",
    [
        "note=nothing changes",
        "task_3.args.model=nvidia/owl-7b-NVFP4",
        "task_0.args.model=/models/owl-7b-FP8-dynamic",
        "task_2.args.model.model_name_or_path=acme/owl-7b",
        "task_1.args.input-data=/scratchspace/./chats/",
        "task_0.engine_args={a-flag-of-tomorrow: 1, enable-prefix-caching: false}",
        "task_0.engine_args.max-model-len=auto",
        "task_0={args: {tp: 8}, slurm_config: {nodes: 2}}",
        "task_3.args={speculative_algorithm: NGRAM, draft_model_dir: null}",
        "task_2.slurm_config.nodes=2",
        "task_2.slurm_config.array=5",
        "slurm_config.gpus_per_node=null",
        "slurm_config.container=/images/mine.sqsh",
        "slurm_config.container=vllm/vllm-openai@sha256:00ff",
        "environment={TRUST_REMOTE_CODE: true, PAD_TOKEN: endoftext, HF_TOKEN_PATH: /run/token}",
        "task_0.args.data=/only/on/the/cluster.jsonl",
    ],
)
def test_a_sound_change_gives_no_finding(tmp_path, override):
    assert dry_run(tmp_path, LISTS, f"pipeline.{override}")["findings"] == []


def test_all_faults_are_reported_at_once_even_within_one_task(tmp_path):
    text = LISTS.replace("--max-seq-len 2048", "--max-seq-len x --tp 8 --nope")
    said = dry_run(tmp_path, text, "pipeline.task_3.slurm_config.nods=1")
    expected = ["bad-argument", "gpus-too-few", "unknown-argument", "unknown-key"]
    assert codes(said) == [(E, code) for code in expected]
    assert len(said["tasks"]) == 4


def test_a_script_of_ones_own_may_write_anything_and_that_is_said(tmp_path):
    said = dry_run(tmp_path, LISTS, "pipeline.task_0={script: null, args: null, inline: make}")
    assert said["findings"] == []
    assert "whether task_0 writes /scratchspace/chats" in not_checked(said)


def test_a_missing_path_fails_a_local_run_and_is_not_checked_for_slurm(tmp_path):
    missing = "pipeline.global_vars.data=/no/such/prompts.jsonl"
    assert codes(dry_run(tmp_path, EAGLE3, missing, executor="local")) == [(E, "missing-input")]
    assert "/no/such/prompts.jsonl" in not_checked(dry_run(tmp_path, EAGLE3, missing))


def test_a_name_that_cannot_be_mounted_is_blamed_on_its_own_line(tmp_path):
    [finding] = dry_run(tmp_path, "job_name: a,b\n" + LISTS)["findings"]
    assert (finding["code"], finding["line"]) == ("bad-value", 1)


def test_mpi_needs_one_task_for_each_rank(tmp_path):
    changes = ["pipeline.slurm_config.container=null", "pipeline.task_1.args.tp=8"]
    changes += ["pipeline.task_1.script=common/eagle3/dump_offline_data.sh"]
    wide = "pipeline.task_1.slurm_config={{nodes: 2, ntasks_per_node: {}}}"
    assert codes(dry_run(tmp_path, LISTS, *changes, wide.format(1))) == [(E, "bad-parallel-size")]
    assert codes(dry_run(tmp_path, LISTS, *changes, wide.format(4))) == []
