import pytest
from safetensors.torch import load_file

from tests.support.commands import DUMP, QUERY, TRAIN, run_step
from tests.support.tiny import write_prompts


@pytest.fixture(scope="session")
def dumped(tmp_path_factory, tiny_model):
    """Holds prompts.jsonl, data/ and states/. Tests only read it."""
    folder = tmp_path_factory.mktemp("dumped")
    prompts = write_prompts(folder / "prompts.jsonl", 40)
    sizes = ["--max-tokens", 24, "--part-size", 4]
    run_step(
        QUERY, "--model", tiny_model, "--", "--data", prompts, "--save", folder / "data", *sizes
    )
    run_step(
        DUMP,
        "--model",
        tiny_model,
        "--input-data",
        folder / "data",
        "--output-dir",
        folder / "states",
    )
    return folder


@pytest.fixture
def train(tmp_path, dumped):
    def train(*words, name="a", job=None):
        run_step(
            TRAIN,
            f"data.offline_data_path={dumped / 'states'}",
            f"training.output_dir={tmp_path / name / 'train'}",
            f"training.export_dir={tmp_path / name / 'export'}",
            *("training.max_steps=12", "training.lr=3e-3", "training.training_seq_len=128"),
            *words,
            job=job,
        )
        return load_file(tmp_path / name / "export/model.safetensors")

    return train
