"""With an adapter, every stage on transformers gives what the merged checkpoint gives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from common.drafts.dflash.options import ALGORITHM as DFLASH
from common.drafts.protocol import module_of
from common.errors import StepError
from common.formats.fingerprints import input_fingerprints
from common.steps.chat import ChatOptions, ChatSession
from common.targets.target import Target
from common.targets.weights import TargetWeights
from tests.support.adapters import LINEAR, RSLORA, rslora_rank_and_scale, save_adapter
from tests.support.commands import BENCH, DUMP, QUERY, TRAIN, conversations, run_step
from tests.support.loopback import serving
from tests.support.mtp import ROLES, save_target, weights_of
from tests.support.stand_in_server import Server
from tests.support.tiny import save_tiny_model, write_prompts

ALL = (*LINEAR, "lm_head", "embed_tokens")
IDS = torch.arange(3, 40)[None]
WEIGHTS = "adapter_model.safetensors"


def assert_same_logits(model, adapter, merged):
    found = Target(str(model), adapter=str(adapter)).load_model()(IDS).logits
    expected = AutoModelForCausalLM.from_pretrained(merged)(IDS).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def chain(tmp_path_factory, tiny_model):
    """The folder of an adapter, with its query and dump and those of the merged checkpoint."""
    folder = tmp_path_factory.mktemp("adapted")
    merged = save_adapter(folder / "support", tiny_model, (*LINEAR, "lm_head"))
    prompts = write_prompts(folder / "prompts.jsonl", 12)
    targets = {"ours": [tiny_model, "--lora", folder / "support"], "merged": [merged]}
    for name, target in targets.items():
        data, states = folder / name / "data", folder / name / "states"
        run_step(
            QUERY, "--model", *target, "--", "--data", prompts, "--save", data, "--max-tokens=8"
        )
        run_step(DUMP, "--model", *target, "--input-data", data, "--output-dir", states)
    return folder


def train(folder, *words):
    outputs = [f"training.output_dir={folder}/train", f"training.export_dir={folder}/export"]
    run_step(TRAIN, *outputs, "training.max_steps=2", "training.training_seq_len=128", *words)
    lines = map(json.loads, (folder / "train/metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


def test_answers_and_states_are_those_of_the_merged_model(chain, dumped):
    ours = conversations(chain / "ours/data")
    assert ours == conversations(chain / "merged/data")
    of_base = conversations(dumped / "data")[0]["samples"][0]["input_ids"]
    assert ours[0]["samples"][0]["input_ids"] != of_base[: len(ours[0]["samples"][0]["input_ids"])]
    [found], [expected] = (chain.glob(f"{name}/states/part-*") for name in ("ours", "merged"))
    torch.testing.assert_close(load_file(found), load_file(expected), rtol=0, atol=1e-4)


def test_training_takes_the_adapter_from_its_data_and_the_card_serves_it(
    chain, tiny_model, tmp_path
):
    expected = train(tmp_path / "merged", f"data.offline_data_path={chain}/merged/states")
    assert expected
    for name, data in (("data_path", "data"), ("offline_data_path", "states")):
        losses = train(tmp_path / data, f"data.{name}={chain}/ours/{data}")
        assert losses == pytest.approx(expected, abs=1e-4)
    run_step(
        BENCH,
        *("--model", tiny_model, "--lora", chain / "support", "--data", chain / "prompts.jsonl"),
        *("--draft-model-dir", tmp_path / "states/export", "--save-dir", tmp_path / "bench"),
        *("--output-length", 8, "--search", "false", "--baselines", "false"),
    )
    card = (tmp_path / "bench/README.md").read_text()
    assert "--enable-lora --lora-modules support=support --max-lora-rank 8" in card
    assert 'ask for the model "support"' in card
    assert str(chain) not in card


def test_chat_answers_as_the_merged_model_does(chain, tiny_model):
    def answer(**target):
        said = []
        options = ChatOptions(**target, draft=None, algorithm="", draft_length=1, output_length=8)
        ChatSession(options, lambda _, **facts: said.append(facts)).answer("Say a")
        return said[-1]["text"]

    adapted = answer(model=str(tiny_model), lora=str(chain / "support"))
    assert adapted == answer(model=str(chain / "support-merged")) != answer(model=str(tiny_model))


def test_training_refuses_another_adapter_than_its_dumps_but_takes_a_copy(
    chain, dumped, tiny_model, tmp_path
):
    save_adapter(tmp_path / "other", tiny_model, seed=1)
    for states in (chain / "ours/states", dumped / "states"):
        with pytest.raises(StepError, match="another adapter"):
            train(tmp_path, f"data.offline_data_path={states}", f"model.lora={tmp_path}/other")
    copy = shutil.copytree(chain / "support", tmp_path / "copy")
    assert train(tmp_path, f"data.offline_data_path={chain}/ours/states", f"model.lora={copy}")
    paths = [str(chain / "support"), str(copy), str(tmp_path / "other")]
    first, second, other = input_fingerprints(paths, [".json"]).values()
    assert first == second != other


def test_rslora_patterns_and_a_tied_head_count_as_on_a_server(tmp_path):
    model = save_tiny_model(tmp_path / "model", tie_word_embeddings=True)
    merged = save_adapter(tmp_path / "a", model, ALL, rslora_rank_and_scale, **RSLORA)
    assert_same_logits(model, tmp_path / "a", merged)


def test_a_draft_that_borrows_the_head_gets_the_base_models_and_learns_the_adapted(
    tiny_model, tmp_path
):
    merged = save_adapter(tmp_path / "a", tiny_model, ALL)
    target = Target(str(tiny_model), adapter=str(tmp_path / "a"))
    weights = TargetWeights.load(target, DFLASH.target_weights)
    options = DFLASH.options.model_validate({"dflash_architecture_config": {}})
    draft = module_of(DFLASH).create(options, weights, [1, 2], torch.ones(272))
    base, adapted = (load_file(f"{each}/model.safetensors") for each in (tiny_model, merged))
    torch.testing.assert_close(draft.target_head.weight, adapted["lm_head.weight"])
    assert draft.model.head.equal(base["lm_head.weight"])
    assert draft.model.embedding.equal(base["model.embed_tokens.weight"])


def test_an_assistant_gets_the_keys_and_values_of_the_merged_model(tmp_path):
    model = save_target(tmp_path / "model", "gemma-shared")
    merged = save_adapter(tmp_path / "a", model)
    found = TargetWeights.load(Target(str(model), adapter=str(tmp_path / "a")), ROLES).tensors
    torch.testing.assert_close(found, weights_of(merged).tensors)
    role = "kv.full_attention.k_proj"
    assert not found[role].equal(weights_of(model).tensors[role])


def test_pickled_weights_under_a_multimodal_class_are_read(chain, tiny_model, tmp_path):
    shutil.copy(chain / "support/adapter_config.json", tmp_path)
    tensors = load_file(chain / "support" / WEIGHTS)
    tensors = {k.replace(".layers.", ".language_model.layers."): v for k, v in tensors.items()}
    tower = "base_model.model.model.visual.blocks.0.mlp.up_proj.lora_{}.weight"
    tensors |= {tower.format(factor): torch.ones(4, 4) for factor in "AB"}
    torch.save(tensors, tmp_path / "adapter_model.bin")
    assert_same_logits(tiny_model, tmp_path, chain / "support-merged")


def test_a_hub_adapter_keeps_to_its_first_commit(chain, tiny_model, hub):
    files = {file.name: file.read_bytes() for file in (chain / "support").iterdir()}
    hub.push("acme/support", files | {"checkpoint-9/optimizer.pt": b"large"})
    assert_same_logits(tiny_model, "acme/support", chain / "support-merged")
    hub.push("acme/support", files | {WEIGHTS: b"damaged"})
    assert_same_logits(tiny_model, "acme/support", chain / "support-merged")
    assert not [request for request in hub.requests if "optimizer" in request]


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("config", "change", "said"),
    [
        ({"use_dora": True}, dict, "has use_dora"),
        ({"modules_to_save": ["lm_head"]}, dict, "has modules_to_save"),
        ({"init_lora_weights": "pissa"}, dict, "init_lora_weights: pissa"),
        ({"peft_type": "IA3"}, dict, "peft_type: IA3"),
        ({"r": 0}, dict, "wrong `r`"),
        ({"alpha_pattern": {"(": 1}}, dict, "wrong pattern"),
        ({}, lambda t: t | {"base_model.model.lm_head.weight": torch.ones(2)}, "no low-rank"),
        ({}, lambda t: dict(list(t.items())[1:]), "lacks one of the two"),
        ({}, lambda t: {k: v[:32, :32].contiguous() for k, v in t.items()}, "not 64|not 272"),
        ({}, renamed("layers.3", "layers.4"), "layer 4, and the model has 4"),
        ({}, renamed("k_proj", "kv_a_proj"), "LlamaForCausalLM lacks"),
        ({}, renamed("mlp.", "mlp.experts.0."), "routed experts"),
    ],
)
def test_an_adapter_that_cannot_be_served_stops_the_query(
    chain, tiny_model, tmp_path, config, change, said
):
    usual = json.loads((chain / "support/adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(usual | config))
    save_file(change(load_file(chain / "support" / WEIGHTS)), tmp_path / WEIGHTS)
    own = ["--data", chain / "prompts.jsonl", "--save", tmp_path / "data"]
    with pytest.raises(StepError, match=said):
        run_step(QUERY, "--model", tiny_model, "--lora", tmp_path, "--", *own)


@pytest.fixture
def served(chain, tiny_model, tmp_path):
    def served(engine, *flags):
        own = ["--data", chain / "prompts.jsonl", "--save", tmp_path / "data", "--max-tokens", 4]
        run_step(f"common/{engine}/query.sh", "--model", tiny_model, *flags, "--", *own)

    return served


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", ["--enable-lora", "--lora-modules", "s=/a/b"]),
        ("vllm", ["--lora_modules", '{"name": "s", "path": "/a/b"}']),
        ("sglang", ["--lora-paths=/a/b"]),
    ],
)
def test_an_adapter_among_the_engines_flags_starts_no_server(served, stand_ins, engine, flags):
    with pytest.raises(StepError, match="Give --lora /a/b in its place"):
        served(engine, *flags)
    assert stand_ins.commands == []


def test_a_server_that_got_an_adapter_by_another_way_answers_nothing(served, stand_ins):
    stand_ins.misbehave(adapters=["support"])
    with pytest.raises(StepError, match="has loaded the adapter support"):
        served("vllm", "--config", "engine.yaml")
    assert stand_ins.noted("body") == []


def test_each_request_to_sglang_names_the_adapter(served, stand_ins, chain):
    stand_ins.misbehave(models=["base"], adapters=["support"])
    served("sglang", "--lora", chain / "support")
    assert f"--lora-paths support={chain}/support" in stand_ins.commands[0]
    answered = [body for body in stand_ins.noted("body") if body.get("stream")]
    assert [body["lora_path"] for body in answered] == ["support"] * 12


@pytest.mark.parametrize(
    ("faults", "flags", "said"),
    [
        ({"adapters": ["other"]}, [], "none of them is known to be the adapter"),
        ({"adapters": ["support"]}, ["--served-model-name", "served"], "none of them is known"),
        ({"adapters": ["support"], "scores": {7: -1.0}}, [], "changes nothing"),
    ],
)
def test_an_existing_server_must_really_run_the_adapter(served, chain, faults, flags, said):
    with serving(Server("vllm", faults=faults)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(StepError, match=said):
            served("vllm", "--lora", chain / "support", "--server-url", url, *flags)


@pytest.mark.parametrize(("owner", "name"), [("vllm", "live"), ("sglang", "served:live")])
def test_an_existing_server_is_asked_for_the_adapter_in_its_own_way(
    served, chain, tmp_path, owner, name
):
    faults, notes = {"adapters": ["live"], "owner": owner}, tmp_path / "notes"
    with serving(Server("vllm", faults=faults, notes=notes)) as server:
        flags = ["--server-url", f"http://127.0.0.1:{server.server_port}"]
        served("vllm", "--lora", chain / "support", *flags, "--served-model-name", "live")
    bodies = [json.loads(line)["body"] for line in notes.read_text().splitlines()]
    assert {body["model"] for body in bodies if body.get("stream")} == {name}
