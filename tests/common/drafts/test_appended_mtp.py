"""The MTP heads of DeepSeek-V3 and GLM, against transformers' own layers."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from common.drafts.chain.unroll import Anchors
from common.drafts.files import Verifier
from common.drafts.mtp import draft as mtp
from common.errors import StepError
from common.formats.export import Export
from common.formats.seen import SeenPrompts
from common.samples.batch import Batch
from common.targets.quantisation import dequantised, in_fp8
from common.targets.shards import Shards
from common.targets.target import Target
from common.training.export import export_draft
from tests.support.mtp import (
    APPENDED,
    change_tensors,
    make_draft,
    real_sample,
    save_target,
    weights_of,
)

HEAD, BIAS = "model.layers.2.", "model.layers.2.mlp.gate.e_score_correction_bias"
BLOCK = [16, 32]


def exported(source, folder, draft, dtype=torch.float32):
    """As training does it, which fails unless the export loads back as the draft."""
    for weight in draft.parameters():
        weight.data = weight.data.to(dtype).float()
    export_draft(
        folder,
        Export("mtp", str(source), "digest", is_whole_model=True),
        module=mtp,
        draft=draft,
        target=weights_of(source),
        verifier=Verifier(str(source), []),
        dtype=dtype,
        trained_keys=[],
        also_seen=SeenPrompts(),
    )
    files = [load_file(file) for file in folder.glob("*.safetensors")]
    tensors = {name: tensor for file in files for name, tensor in file.items()}
    assert len(tensors) == sum(map(len, files)), "each tensor once"
    return tensors


def change_config(folder, **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))


@pytest.mark.parametrize("kind", APPENDED)
@torch.no_grad()
def test_the_head_is_the_targets_own_kind_of_layer(tmp_path, kind):
    """The twin's head is a copy of its last layer, so transformers' layer is the reference."""
    model = AutoModelForCausalLM.from_pretrained(save_target(tmp_path, kind))
    stored, inner = load_file(tmp_path / "model.safetensors"), model.model
    draft, (sample, _) = mtp.load(tmp_path, weights_of(tmp_path)), real_sample(model, [1] * 16)

    def norm(name, x):
        eps = model.config.rms_norm_eps
        return functional.rms_norm(x, (64,), stored[f"{HEAD}{name}.weight"], eps)

    batch, anchor = Batch.of([sample]), 7
    ids, states = sample.tensors["input_ids"], sample.tensors["final"][: anchor + 1]
    for hidden in draft.unrolled(batch, Anchors.of(batch, 3)):
        embedded = inner.embed_tokens(ids[1 : len(states) + 1])
        embedded[0] = 0
        joined = torch.cat([norm("enorm", embedded), norm("hnorm", states)], -1)
        x = (joined @ stored[f"{HEAD}eh_proj.weight"].T)[None]
        rotation = inner.rotary_emb(x, torch.arange(len(states))[None])
        output = inner.layers[1](x, position_embeddings=rotation, attention_mask=None)
        last = norm("shared_head.norm", output[0, -1:])
        found = draft.model.logits(hidden[anchor])
        torch.testing.assert_close(found, model.lm_head(last)[0], atol=2e-4, rtol=1e-3)
        states = torch.cat([states, last])


@pytest.mark.parametrize("kind", APPENDED[:2])
def test_an_export_has_the_sources_names_and_its_routers_bias_in_fp32(tmp_path, kind):
    source = save_target(tmp_path / "source", kind)
    before = load_file(source / "model.safetensors")
    after = exported(source, tmp_path / "export", make_draft(source), torch.bfloat16)
    assert sorted(after) == sorted(before)
    changed = {name for name in after if not torch.equal(after[name].float(), before[name])}
    assert f"{HEAD}enorm.weight" in changed
    assert all(name.startswith(HEAD) for name in changed)
    assert not changed & {BIAS, f"{HEAD}embed_tokens.weight", f"{HEAD}shared_head.head.weight"}


def test_a_target_without_a_head_gets_a_new_one_that_its_config_states(tmp_path):
    source = save_target(tmp_path / "source", "deepseek")
    file = source / "model.safetensors"
    change_tensors(file, lambda held: {k: w for k, w in held.items() if HEAD not in k})
    change_config(source, num_nextn_predict_layers=0)
    assert f"{HEAD}eh_proj.weight" in exported(source, tmp_path / "export", make_draft(source))
    assert (
        json.loads((tmp_path / "export/config.json").read_text())["num_nextn_predict_layers"] == 1
    )


def in_blocks(tensors):
    """As DeepSeek stores it, with scales that are no powers of two."""
    for name, weight in list(tensors.items()):
        if name.startswith(HEAD) and "_proj" in name and "eh_proj" not in name:
            blocks = weight.view(-1, BLOCK[0], 1, weight.shape[1])
            columns = [part.abs().amax((1, 2, 3)) for part in blocks.split(BLOCK[1], dim=-1)]
            scale = torch.stack(columns, dim=1) / 448
            spread = scale.repeat_interleave(BLOCK[0], 0).repeat_interleave(BLOCK[1], 1)
            tensors[name] = (weight / spread[:, : weight.shape[1]]).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale
    return tensors


def test_the_head_of_an_fp8_checkpoint_is_exported_in_fp8_again(tmp_path):
    source = save_target(tmp_path / "source", "deepseek")
    change_tensors(source / "model.safetensors", in_blocks)
    change_config(source, quantization_config={"quant_method": "fp8", "weight_block_size": BLOCK})
    before, draft = load_file(source / "model.safetensors"), make_draft(source)
    name = f"{HEAD}self_attn.q_b_proj.weight"
    trained = draft.model.self_attn.q_b_proj.weight.data.mul_(3).clone()

    after = exported(source, tmp_path / "export", draft)
    forms = [{k: (w.dtype, w.shape) for k, w in each.items()} for each in (before, after)]
    assert forms[0] == forms[1]
    restored = Shards(Target(str(tmp_path / "export"))).read(name).float()
    assert 0 < (restored - trained).norm() < 0.04 * trained.norm()


@pytest.mark.parametrize("scales", [(), (1,), (40, 1), (40,), (3, 2)])
def test_fp8_keeps_a_weight_that_it_has_rounded_before(scales):
    def rounded(weight):
        values, scale = in_fp8(weight, scales, BLOCK)
        assert scale.shape == scales
        return dequantised(values, {"weight_scale": scale}, BLOCK)

    weight = torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
    weight[:16] = 0
    once = rounded(weight)
    assert (once - weight).norm() < 0.04 * weight.norm()
    assert torch.equal(rounded(once), once)


@pytest.mark.parametrize(
    ("keys", "said"),
    [({"num_nextn_predict_layers": 2}, "2 layers"), ({"scoring_func": "softmax"}, "scoring_func")],
)
def test_a_head_that_we_do_not_compute_is_refused_by_its_key(tmp_path, keys, said):
    change_config(save_target(tmp_path, "deepseek"), **keys)
    with pytest.raises(StepError, match=said):
        make_draft(tmp_path)
