"""vLLM must propose what our decoder proposes. Equal output would only show that a draft loads."""

import json
import os
import shutil
import subprocess
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from common.companion.inputs import batch_of
from common.drafts.protocol import module_of
from common.drafts.rotary import Rotary
from common.drafts.table import ALGORITHMS
from common.engines.hf.engine import HfEngine
from common.engines.protocol import Request, Sampling, Speculation
from common.targets.target import Target
from common.targets.weights import TargetWeights
from tests.support.commands import DUMP, QUERY, ROOT, TRAIN, conversations, run_step
from tests.support.mtp import CENTROIDS, make_draft, save_quiet_target
from tests.support.tiny import save_tiny_model, write_prompts
from tests.support.vllm import ON_A_CPU

pytestmark = [pytest.mark.vllm, pytest.mark.media, pytest.mark.xdist_group("vllm-proposals")]

LENGTH, TOKENS = 3, 24
GEOMETRY = "eagle.eagle_architecture_config"
# The dump's layers, and the options of training.
TRAINED = {
    "plain": ("eagle", []),
    "unusual": ("0,3,6", ["eagle.draft_vocab_size=48", f"{GEOMETRY}.partial_rotary_factor=0.5"]),
    "two-layers": ("2,7", [f"{GEOMETRY}.{norm}=true" for norm in ("fc_norm", "norm_output")]),
    "dflash": (
        "dflash",
        [
            *("--config", "speculative_decoding/dflash.yaml", "dflash.dflash_num_anchors=8"),
            f"dflash.dflash_block_size={LENGTH + 1}",
            "dflash.dflash_architecture_config.num_hidden_layers=2",
            "dflash.dflash_architecture_config.partial_rotary_factor=0.5",
        ],
    ),
}
DRAFTS = ["plain/export", "unusual/export", "unusual/export/speculators", "two-layers/export"]
DRAFTS += ["dflash/export", "dflash/export/speculators"]
# On a CPU, vLLM has linear attention only in bf16, where near-ties flip. A head has none.
FULL = {"layer_types": ["full_attention"] * 2}
MTP = {
    "dense-mtp/export": ("dense", FULL, {}),
    "experts-mtp/export": ("experts", FULL, {}),
    "deepseek-mtp/export": ("deepseek", {}, {}),
    "glm-mtp/export": ("glm", {}, {}),
    "gemma-mtp/export": ("gemma", {}, {}),
    "centroids-mtp/export": ("gemma-shared", {}, CENTROIDS),
}
SECTIONS = {"mrope_section": [4, 2, 2], "partial_rotary_factor": 0.5}
ROPES = [
    {"partial_rotary_factor": 0.25},
    SECTIONS,
    SECTIONS | {"mrope_interleaved": True},
    {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
]


def algorithm_of(draft):
    return next((name for name in ("dflash", "mtp") if f"{name}/export" in str(draft)), "eagle3")


def model_of(folder, draft):
    return (folder / draft).with_name("model") if draft in MTP else folder / "model"


def save_mtp(folder, kind, changes, geometry):
    """Trained a little on its target's own answers, so that some proposals are accepted."""
    model = save_quiet_target(folder / "model", kind, **changes)
    target, draft = (
        Target(str(model)).load_model(),
        make_draft(model, geometry, cross_entropy_share=1),
    )
    starts = [Request([token], 12) for token in range(2, 272, 9)]
    answers = HfEngine(target).generate(starts, Sampling(frozenset()), 32)
    ids = torch.tensor([answer.tokens for answer in answers])
    with torch.no_grad():
        states = target(ids, output_hidden_states=True).hidden_states
    batch = batch_of(states, draft.layers, ids, (ids >= 0, None, None), ids.device)
    optimizer = torch.optim.Adam(draft.parameters(), lr=5e-3)
    for _ in range(25):
        draft.loss(batch).backward()
        optimizer.step(), optimizer.zero_grad()
    if kind == "glm":
        # vLLM 0.32 feeds back the state before this norm, which only an even gain hides.
        draft.model.shared_head["norm"].weight.data.fill_(1)
    (folder / "export").mkdir()
    draft.export(folder / "export", draft.state_dict(), torch.float32)


def rotation(rope):
    draw = torch.Generator().manual_seed(0)
    positions = torch.randint(500, (9, 3) if "mrope_section" in rope else (9,), generator=draw)
    heads = torch.randn(9, 32, generator=draw)
    return {"rope_type": "default", "rope_theta": 100.0} | rope, heads.tolist(), positions.tolist()


def share_key_norms(export):
    """On a CPU, vLLM 0.32 norms every layer's context keys with the first layer's weight."""
    for file in (export / "model.safetensors", export / "speculators/model.safetensors"):
        weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
        first, second = (f"layers.{n}.self_attn.k_norm.weight" for n in (0, 1))
        file.unlink()
        save_file(weights | {second: weights[first].clone()}, file)


@pytest.fixture(scope="module")
def folder(vllm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("proposals")
    model = save_tiny_model(folder / "model", num_hidden_layers=8, initializer_range=0.2)
    prompts = write_prompts(folder / "prompts.jsonl", 16)
    sizes = ["--max-tokens", TOKENS, "--save", folder / "data"]
    run_step(QUERY, "--model", model, "--", "--data", prompts, *sizes)
    for name, (layers, options) in TRAINED.items():
        paths = ["--input-data", folder / "data", "--output-dir", folder / name / "states"]
        run_step(DUMP, "--model", model, *paths, "--aux-layers", layers)
        run_step(
            TRAIN,
            f"data.offline_data_path={folder / name / 'states'}",
            f"training.output_dir={folder / name / 'train'}",
            f"training.export_dir={folder / name / 'export'}",
            *("training.max_steps=80", "training.lr=3e-3", "training.training_seq_len=256"),
            *("training.ar_validate_steps=0", *options),
        )
    share_key_norms(folder / "dflash/export")
    for name, case in MTP.items():
        save_mtp((folder / name).parent, *case)
    return folder


@pytest.fixture(scope="module")
def prompts(folder):
    samples = [each["samples"][0] for each in conversations(folder / "data")[:4]]
    return [sample["input_ids"][: sample["loss_mask"].index(1)] for sample in samples]


@pytest.fixture(scope="module")
def theirs(vllm, folder, prompts):
    order = {"prompts": prompts, "length": LENGTH, "tokens": TOKENS, "drafts": {}}
    for name in (*DRAFTS, *MTP):
        is_whole = (folder / name / "model-mtp.safetensors").exists()
        model = None if is_whole else str(model_of(folder, name))
        order["drafts"][str(folder / name)] = {"method": algorithm_of(name), "model": model}
    order["rotations"] = list(map(rotation, ROPES))
    (folder / "order.json").write_text(json.dumps(order))
    script = ROOT / "tests/support/vllm_proposals.py"
    ended = subprocess.run(
        [vllm / "python", "-P", script, folder / "order.json", folder / "result.json"],
        env=os.environ | ON_A_CPU | {"PYTHONPATH": os.environ.get("DRAFTLINE_TEST_MEDIA", "")},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, (ended.stdout + ended.stderr)[-4000:]
    results = json.loads((folder / "result.json").read_text())
    return {name: results[str(folder / name)] for name in (*DRAFTS, *MTP)} | {
        "rotated": results["rotated"]
    }


def ours(model, draft, prompts):
    """For each prompt: the proposals of every step, and what the steps gained."""
    target, algorithm = Target(str(model)), ALGORITHMS[algorithm_of(draft)]
    loaded = module_of(algorithm).load(draft, TargetWeights.load(target, algorithm.target_weights))
    engine, proposals = HfEngine(target.load_model()), []

    def recording():
        proposer = loaded.proposer()
        propose = proposer.propose
        proposals.append([])

        def propose_and_record(verified, count):
            proposals[-1] += propose(verified, count)
            return proposals[-1][-1:]

        proposer.propose = propose_and_record
        return proposer

    speculation = Speculation(algorithm.name, LENGTH, recording)
    gains = [
        engine.generate([Request(prompt, TOKENS)], Sampling(frozenset()), 1, speculation)[0].gains
        for prompt in prompts
    ]
    return proposals, gains


def agreeing(first, second):
    pairs = [pair for a, b in zip(first, second, strict=True) for pair in zip(a, b, strict=False)]
    return sum(a == b for a, b in pairs) / len(pairs)


@pytest.mark.parametrize("name", [*DRAFTS, *MTP])
def test_vllm_proposes_the_tokens_that_our_decoder_proposes(folder, prompts, theirs, name):
    proposals, gains = ours(
        model_of(folder, name), folder / name.removesuffix("/speculators"), prompts
    )
    # vLLM drafts once more, after the last token.
    assert [steps[:-1] for steps in theirs[name]["proposals"]] == proposals
    # Agreeing would mean little if each answer had one token proposed over and over.
    assert len({token for steps in proposals for step in steps for token in step}) > len(prompts)
    assert min(map(min, gains)) == 1 < max(map(max, gains))


@pytest.mark.parametrize("fault", ["layers", "rotary"])
def test_that_comparison_notices_a_wrong_convention(folder, prompts, theirs, fault, tmp_path):
    draft = shutil.copytree(folder / "unusual/export", tmp_path / "draft")
    config = json.loads((draft / "config.json").read_text())
    if fault == "layers":
        config["eagle_aux_hidden_state_layer_ids"] = [2, 4, 5]
    else:
        config["rope_parameters"]["partial_rotary_factor"] = 1.0
    (draft / "config.json").write_text(json.dumps(config))
    proposals, _ = ours(folder / "model", draft, prompts)
    assert agreeing(theirs["unusual/export"]["proposals"], proposals) < 0.9


@pytest.mark.parametrize("number", range(len(ROPES)))
def test_our_rotation_is_that_of_vllm(theirs, number):
    rope, heads, positions = rotation(ROPES[number])
    [found] = Rotary(rope, 32, 512)(torch.tensor([heads]), torch.tensor(positions))
    torch.testing.assert_close(found, torch.tensor(theirs["rotated"][number]), atol=1e-3, rtol=0)


FUSED = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj"}
FUSED |= {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}


@pytest.mark.parametrize("name", DRAFTS)
def test_the_export_fills_every_tensor_of_vllms_model_by_its_full_name(folder, theirs, name):
    """Its loader would not notice a missing one."""
    exported = defaultdict(list)
    for key, tensor in load_file(folder / name / "model.safetensors").items():
        exported[".".join(FUSED.get(word, word) for word in key.split("."))].append(tensor.shape)
    exported.pop("t2d", None)
    stacked = {key: [sum(s[0] for s in each), *each[0][1:]] for key, each in exported.items()}
    expected = {
        key.removeprefix("model.").replace("draft_id_to_target_id", "d2t"): shape
        for key, shape in theirs[name]["shapes"].items()
        if not key.endswith(("embed_tokens.weight", "mask_embedding"))
    }
    if algorithm_of(name) == "dflash":
        del expected["lm_head.weight"]
    else:
        # vLLM pads the rows of a head to a multiple of 64.
        stacked["lm_head.weight"][0] += -stacked["lm_head.weight"][0] % 64
    assert stacked == expected
