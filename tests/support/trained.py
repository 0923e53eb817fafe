"""Drafts that have really learnt a tiny target, for the tests that take anyone's draft."""

import pytest

from tests.support.commands import DUMP, QUERY, run_step
from tests.support.tiny import save_tiny_model, write_prompts

_OPTIONS = {
    "eagle3": ["eagle.draft_vocab_size=256", "eagle.eagle_architecture_config.fc_norm=true"],
    "dspark": [
        *("dspark.draft_vocab_size=256", "dspark.dflash_block_size=3", "dspark.markov_rank=16"),
        *("dspark.dflash_architecture_config.num_hidden_layers=1", "dspark.dflash_num_anchors=16"),
    ],
    "dflash2": [
        *("dflash2.dflash_block_size=4", "dflash2.selector_rank=16", "training.max_steps=30"),
        "dflash2.dflash_architecture_config.num_hidden_layers=1",
    ],
}
_SCRIPTS = {"eagle3": "common/eagle3/train_eagle.sh"}


class Trained:
    """A target with its prompts and its dump. A draft is trained when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder
        self.model = save_tiny_model(folder / "model", num_hidden_layers=8, initializer_range=0.08)
        self.prompts = write_prompts(folder / "prompts.jsonl", 96)
        sizes = ["--max-tokens", 24, "--batch-size", 96, "--save", folder / "data"]
        run_step(QUERY, "--model", self.model, "--", "--data", self.prompts, *sizes)
        paths = ["--input-data", folder / "data", "--output-dir", folder / "states"]
        run_step(DUMP, "--model", self.model, *paths)

    def draft(self, algorithm):
        folder = self.folder / algorithm
        if not folder.exists():
            run_step(
                _SCRIPTS.get(algorithm, f"common/{algorithm}/train_{algorithm}.sh"),
                f"data.offline_data_path={self.folder / 'states'}",
                *(f"training.{name}_dir={folder / name}" for name in ("output", "export")),
                *("training.max_steps=100", "training.lr=3e-3", "training.training_seq_len=512"),
                *("training.ar_validate_steps=0", "data.held_out_share=0.2", *_OPTIONS[algorithm]),
            )
        return folder / "export"


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("trained"))
