import os
import time

import pytest
from safetensors.torch import load_file

from tests.support.commands import DUMP, QUERY, TRAIN, run_step
from tests.support.hub import MockHub
from tests.support.loopback import serving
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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock Hub, which this process and its children ask, in a run with an empty cache."""
    import datasets
    from huggingface_hub import HfFileSystem, constants, hf_api

    with serving(MockHub()) as server:
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache/hub"))
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache/datasets")
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        # That is a service on another host. In a child, the proxy below leads it to the mock.
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith("HF_"):
                monkeypatch.delenv(name)
        server.environment = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "http_proxy": server.url,
            "https_proxy": server.url,
        }
        monkeypatch.setenv("DRAFTLINE_SCRATCH", str(tmp_path / "scratch"))
        # The clients' own retries would wait for minutes.
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        yield server
    HfFileSystem.clear_instance_cache()
