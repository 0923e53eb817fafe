"""The few target tensors that a draft needs, straight from the checkpoint's shards."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from torch import Tensor

from ..errors import StepError
from .config import TargetShape
from .mtp import kv_names
from .shards import Shards
from .target import Target
from .tensor_names import tensor_names


@dataclass(frozen=True)
class TargetWeights:
    """By role: `embedding` and `head` are [vocabulary, hidden], `final_norm` is [hidden].

    The embedding is as stored, without any scale: vLLM's drafts apply none. The role `mtp` brings
    the target's own head under its names, or what makes the keys and values for an assistant.
    """

    shape: TargetShape
    tensors: dict[str, Tensor]
    source: Target | None = None

    @classmethod
    def load(cls, target: Target, roles: Iterable[str]) -> "TargetWeights":
        shards, roles = Shards(target), set(roles)
        tensors = by_role(target.shape, shards.names, shards.read, roles, target.name)
        if "mtp" in roles and target.shape.family.mtp == "native":
            tensors |= shards.head()
        return cls(target.shape, tensors, target)


def by_role(
    shape: TargetShape,
    stored: Collection[str],
    read: Callable[[str], Tensor],
    roles: Collection[str],
    owner: str,
) -> dict[str, Tensor]:
    """A role brings its bias. A final norm may have no weight, and is then left out."""
    names = tensor_names(stored, shape.tied_head)
    missing = sorted(set(roles) - set(names) - {"final_norm", "mtp"})
    if missing:
        raise StepError("unsupported-model", f"found no {missing[0]} among {owner}'s tensors")
    wanted = {role: name for role, name in names.items() if role.removesuffix("_bias") in roles}
    if "mtp" in roles and shape.family.mtp == "assistant":
        wanted |= kv_names(shape.text, stored, names["embedding"])
    tensors = {name: read(name) for name in sorted(set(wanted.values()))}
    return {role: tensors[name] for role, name in wanted.items()}
