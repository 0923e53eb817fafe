"""Checks that need facts about the target and the GPUs."""

import shutil

import pytest

from tests.support.recipes import LISTS, checkpoint, codes, dry_run, not_checked, profile

E, W = "error", "warning"
VLLM = """\
extends: eagle3
model: {type: llama, layers: 32, hidden_size: 4096, attention_heads: 32, vocab_size: 32000}
pipeline:
  global_vars: {hf_model: acme/owl, gpus_per_node: 8}
"""
NO_BLOCK = "model=null"


def variable(name, value):
    return f"pipeline.global_vars.{name}={value}"


@pytest.fixture
def check(tmp_path):
    def check(*overrides, **site):
        return dry_run(tmp_path, VLLM, *overrides, cluster=profile(tmp_path, **site))

    return check


@pytest.fixture
def folder(tmp_path):
    return lambda *files, **config: variable(
        "hf_model", checkpoint(tmp_path / "m", *files, **config)
    )


def estimate(said, task, what):
    return next(e["gb"] for e in said["estimates"] if (e["task"], e["what"]) == (task, what))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "fits"),
    [(32, 8, 8, True), (32, 2, 8, True), (32, 8, 3, False), (28, 4, 8, False), (24, 4, 6, False)],
)
def test_heads_must_divide_over_the_ranks_of_a_serving_engine(check, heads, kv_heads, size, fits):
    shape = [f"model.attention_heads={heads}", f"model.kv_heads={kv_heads}"]
    shape.append(variable("tensor_parallel", size))
    assert codes(check(*shape)) == ([] if fits else [(E, "bad-parallel-size")])
    assert codes(check(*shape, variable("engine", "hf"))) == []


@pytest.mark.parametrize(
    ("overrides", "site", "expected"),
    [
        ([], {"gpu_type": "h100"}, [(E, "gpu-memory")]),
        ([], {"gpu_type": "NVIDIA B200"}, []),
        ([variable("tensor_parallel", 2)], {"gpu_type": "a100"}, []),
        ([variable("tensor_parallel", 2)], {"gpu_type": "a100-40gb"}, [(E, "gpu-memory")]),
        ([variable("engine", "hf")], {"gpu_type": "h100"}, []),
        ([variable("engine", "hf")], {"gpu_memory_gb": 16}, [(E, "gpu-memory"), (W, "gpu-memory")]),
        (
            ["pipeline.engine_args.gpu-memory-utilization=0.5"],
            {"gpu_type": "b200"},
            [(E, "gpu-memory")],
        ),
        (["pipeline.engine_args.max-model-len=128k"], {"gpu_type": "b200"}, [(W, "gpu-memory")]),
        (["pipeline.engine_args.quantization=fp8"], {"gpu_type": "h100"}, [(W, "gpu-memory")]),
        ([], {"gpu_type": "b200", "gpus_per_node": 4}, [(E, "gpus-too-few")]),
    ],
)
def test_140_gb_of_weights_are_held_against_the_gpus(check, overrides, site, expected):
    longer = "pipeline.task_2.args.training.train_bs=4"
    assert codes(check("model.weights.gb=140", longer, *overrides, **site)) == expected


def test_what_is_not_known_is_listed_and_not_passed(check):
    assert "no cluster profile gives gpu_memory_gb" in not_checked(check("model.weights.gb=9000"))
    assert "the size of acme/owl is not known" in not_checked(check(gpu_type="h100"))
    assert "no model block" in not_checked(check(NO_BLOCK))
    assert "EAGLE3 support" in not_checked(check("model.type=owl"))


def test_a_config_alone_gives_the_weights_and_the_cache(check, folder):
    # Llama 2 7B has 6.74B parameters, and caches 0.5 MiB a token.
    said = check(NO_BLOCK, folder(), gpu_memory_gb=12)
    assert estimate(said, "task_0", "GPU memory") == pytest.approx(13.48 + 4096 * 2**19 / 1e9, 0.01)
    assert (E, "gpu-memory") in codes(said)


def test_the_size_on_disk_wins_over_a_count_and_is_held_against_the_block(check, folder):
    model = folder({"model.safetensors.index.json": {"metadata": {"total_size": 200e9}}})
    said = check(model, "model.weights.gb=14", gpu_type="b200")
    assert codes(said) == [(E, "gpu-memory"), (W, "model-facts-differ")]


@pytest.mark.parametrize(
    ("stored_as", "gpu", "expected"),
    [
        ("nvfp4", "h100", [(E, "weight-format")]),
        ("NVFP4", "gb200", []),
        ("fp8", "a100", [(W, "weight-format")]),
        ("fp8", "h200", []),
        ("int4", "a100", []),
    ],
)
def test_a_gpu_must_have_the_format(check, stored_as, gpu, expected):
    assert codes(check(f"model.weights.format={stored_as}", gpu_type=gpu)) == expected


@pytest.mark.parametrize("fact", ["layers=31", "type=qwen3", "weights.format=fp8", "kv_heads=8"])
def test_the_block_is_compared_with_the_checkpoint(check, folder, fact):
    model = folder()
    assert codes(check(model)) == []
    [finding] = check(model, f"model.{fact}")["findings"]
    assert (finding["code"], finding["line"]) == ("model-facts-differ", 2)


def test_the_checkpoint_wins_over_the_block(check, folder):
    said = check(folder(num_attention_heads=28), variable("tensor_parallel", 8))
    assert codes(said) == [(E, "bad-parallel-size"), (W, "model-facts-differ")]


def test_a_checkpoint_is_found_in_the_mirror_and_the_cache_but_not_across_ssh(
    check, tmp_path, monkeypatch
):
    mirror, named = tmp_path / "mirror", variable("hf_model", "/hf-local/acme/owl")
    checkpoint(mirror / "acme/owl", num_hidden_layers=3)
    assert codes(check(named, hf_local=str(mirror))) == [(W, "model-facts-differ")]
    assert codes(check(named, hf_local=str(mirror), host="far.example")) == []
    cached = tmp_path / "hub/models--acme--owl"
    shutil.copytree(mirror / "acme/owl", cached / "snapshots/abc")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    assert codes(check(named)) == [(W, "model-facts-differ")]


def test_a_folder_that_is_no_checkpoint_is_refused(check, tmp_path):
    assert codes(check(variable("hf_model", tmp_path))) == [(E, "bad-checkpoint")]
    (tmp_path / "config.json").write_text("{")
    assert codes(check(variable("hf_model", tmp_path))) == [(E, "bad-checkpoint")]
    (tmp_path / "config.json").write_text('{"d_model": 8}')
    assert "gives no hidden_size" in not_checked(check(variable("hf_model", tmp_path)))


def test_a_target_needs_a_chat_template_from_somewhere(check, folder, tmp_path):
    model = folder({"tokenizer_config.json": {"eos_token": "</s>"}})
    assert codes(check(model)) == [(E, "no-chat-template")]
    assert codes(check(model, variable("chat_template", "/templates/mine.jinja"))) == []
    (tmp_path / "m/chat_template.jinja").touch()
    assert codes(check(model)) == []


TRUST = variable("trust_remote_code", "true")
GENERIC = "pipeline.engine_args.hf-overrides={architectures: [DeepseekV3ForCausalLM]}"
SILENCED = "silence=missing-environment"
TRANSFORMERS = [variable("dump_engine", "hf"), variable("bench_engine", "hf")]


@pytest.mark.parametrize(
    ("family", "overrides", "expected"),
    [
        ("step3p5", [TRUST], [(E, "target-not-supported")]),
        ("step3p5", TRANSFORMERS, [(E, "remote-code")]),
        ("step3p5", [TRUST, *TRANSFORMERS], []),
        ("gpt_oss", [], []),
        ("gpt_oss", ["pipeline.environment.TIKTOKEN_RS_CACHE_DIR=/cache", SILENCED], []),
        ("deepseek_v32", [GENERIC], [(W, "no-chat-template")]),
        ("deepseek_v32", [variable("engine", "hf")], [(E, "no-chat-template")]),
        ("deepseek_v32", ["pipeline.engine_args.tokenizer-mode=deepseek_v32", GENERIC], []),
    ],
)
def test_a_family_gets_what_it_needs(check, family, overrides, expected):
    assert codes(check(f"model.type={family}", *overrides)) == expected


def test_a_family_that_is_guessed_from_a_name_gives_only_warnings(check):
    said = check(NO_BLOCK, variable("hf_model", "/models/Step-3.5-Flash"))
    assert codes(said) == [(W, "remote-code"), (W, "target-not-supported")]


def test_a_checkpoint_of_an_unknown_family_may_need_its_code(check, folder):
    model = folder(model_type="owl", auto_map={"AutoConfig": "owl.Config"})
    assert codes(check(NO_BLOCK, model)) == [(W, "remote-code")]


def test_layer_ids_must_exist_and_agree(check):
    assert codes(check("pipeline.task_1.args.aux-layers=1,15,31")) == []
    assert codes(check("pipeline.task_1.args.aux-layers=1,15,32")) == [(E, "bad-layers")]
    asked = "pipeline.task_2.args.eagle.eagle_architecture_config.eagle_aux_hidden_state_layer_ids"
    assert codes(check(f"{asked}=[1, 15, 28]")) == []
    assert codes(check(f"{asked}=[1, 15, 29]")) == [(E, "bad-layers")]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, []),
        ({}, [(W, "model-mismatch")]),
        ({"hidden_size": 2048}, [(E, "model-mismatch")]),
    ],
)
def test_configs_tell_a_quantised_variant_from_another_model(tmp_path, other, expected):
    trained = variable("target", checkpoint(tmp_path / "one"))
    served = f"pipeline.task_3.args.model={checkpoint(tmp_path / 'two', **other)}"
    assert codes(dry_run(tmp_path, LISTS, trained, served)) == expected


def test_the_dump_is_held_against_free_space_where_that_is_known(check, tmp_path):
    many = [variable("num_samples", 10**9), variable("max_seq_len", 1000)]
    said = check(*many, job_dir=str(tmp_path / "runs"))
    assert estimate(said, "task_1", "disk") == 1000 * 4 * 4096 * 2
    assert codes(said) == [(W, "disk-space")]
    assert codes(check(variable("num_samples", 1), job_dir=str(tmp_path))) == []
    assert "free space" in not_checked(check(*many, job_dir=str(tmp_path), host="far.example"))


def test_the_rows_of_a_file_bound_the_dump(check, tmp_path):
    (tmp_path / "few.jsonl").write_text('{"prompt": "a"}\n' * 10)
    said = check(variable("data", tmp_path / "few.jsonl"), variable("max_seq_len", 1000))
    assert estimate(said, "task_1", "disk") == 10 * 1000 * 4 * 4096 * 2 / 1e9


def test_a_model_too_large_for_this_machine_is_refused_locally(tmp_path):
    said = dry_run(tmp_path, VLLM, "model.weights.gb=90000", executor="local")
    assert codes(said) == [(E, "too-large-for-here")]


def test_the_disk_estimate_follows_the_store_and_counts_written_prompts(check):
    def disk(*overrides):
        return estimate(check(variable("num_samples", 1000), *overrides), "task_1", "disk")

    assert disk(variable("store", "int8")) == pytest.approx(disk() * 17 / 32, rel=0.01)
    assert disk(variable("write_prompts", 500)) == pytest.approx(disk() * 1.5, rel=0.01)


@pytest.mark.parametrize(
    ("flag", "release", "expected"),
    [
        ("swap-space=4", "v0.33.0", [(E, "suspicious-flag")]),
        ("mamba-cache-mode=align", "v0.33.0", []),
        ("mamba-cache-mode=align", "v0.36.0", [(E, "suspicious-flag")]),
    ],
)
def test_a_flag_that_the_images_release_has_lost_is_refused(check, flag, release, expected):
    image = variable("container", f"vllm/vllm-openai:{release}")
    assert codes(check(f"pipeline.engine_args.{flag}", image)) == expected
