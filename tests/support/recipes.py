"""Dry-run a recipe in this process."""

from pipelines.cli.dryrun import review_json
from pipelines.review import destination_of, review_file

EAGLE3 = """\
extends: eagle3
pipeline:
  global_vars:
    engine: hf
    hf_model: acme/model
    data: acme/prompts
"""


def dry_run(folder, text, *overrides, executor="slurm", cluster=None):
    path = folder / "recipe.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    review = review_file(str(path), overrides, cluster, lambda r: destination_of(r, executor))
    return review_json(review)


def errors(said):
    return [finding for finding in said["findings"] if finding["severity"] == "error"]


def only_error(said):
    [finding] = errors(said)
    return finding


def value_after(argv, flag):
    assert argv.count(flag) == 1, argv
    return argv[argv.index(flag) + 1]
