import pytest

from tests.support.commands import DUMP, QUERY, run_step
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
