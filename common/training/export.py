"""Export the best checkpoint, and prove that what was written is the draft that was trained."""

from pathlib import Path

import torch

from ..drafts.files import Verifier, write_speculators_form
from ..drafts.protocol import Draft, DraftModule
from ..errors import StepError
from ..formats import manifest as manifests
from ..formats.atomic import publishing, remove_leftovers
from ..formats.manifest import Manifest, claim, has_manifest
from ..formats.seen import SeenPrompts, write_seen
from ..targets.weights import TargetWeights


def check_export_is_free(folder: Path, manifest: Manifest) -> None:
    """Before training, not after it."""
    if has_manifest(folder):
        claim(folder, manifest)
    elif folder.exists() and any(folder.iterdir()):
        raise StepError("wrong-input", f"training.export_dir, {folder}, already holds other files")


@torch.no_grad()
def _verify(trained: Draft, loaded: Draft) -> None:
    expected, found = trained.export_checks(), loaded.export_checks()
    for name, value in expected.items():
        slack = 1e-4 if value.is_floating_point() else 0
        if value.shape != found[name].shape or not torch.allclose(value, found[name], slack, slack):
            raise StepError(
                "export-mismatch",
                f"loaded back, the export differs from the trained draft in {name}",
            )


def export_draft(
    folder: Path,
    manifest: Manifest,
    *,
    module: DraftModule,
    draft: Draft,
    target: TargetWeights,
    verifier: Verifier,
    dtype: torch.dtype,
    trained_keys: list[int],
    also_seen: SeenPrompts,
) -> None:
    """`draft` is a whole one on the host, whose weights are already rounded to `dtype`."""
    remove_leftovers(folder)
    with publishing(folder) as temporary:
        temporary.mkdir()
        draft.export(temporary, draft.state_dict(), dtype)
        _verify(draft, module.load(temporary, target))
        own = draft.speculators_keys(dtype)
        if own:
            write_speculators_form(temporary, own, verifier, draft.length)
        write_seen(temporary, trained_keys, also_seen)
        (temporary / manifests.FILE).write_text(manifest.to_text())
