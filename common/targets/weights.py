"""The few target tensors that a draft needs, straight from the checkpoint's shards."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from ..errors import StepError
from .adapter import HEAD, place_of
from .config import TargetShape
from .merging import LowRankUpdates
from .mtp import kv_names
from .shards import Shards
from .target import Target
from .tensor_names import tensor_names

UNADAPTED_HEAD = "unadapted_head"


@dataclass(frozen=True)
class TargetWeights:
    """By role: `embedding` and `head` are [vocabulary, hidden], `final_norm` is [hidden].

    The embedding is as stored, without any scale: vLLM's drafts apply none. The role `mtp` brings
    the target's own head under its names, or what makes the keys and values for an assistant.

    An adapter is merged into all but the embedding, since a server lends a draft the checkpoint's.
    It does so with the head too, which is `unadapted_head` where the adapter changes it.
    """

    shape: TargetShape
    tensors: dict[str, Tensor]
    source: Target | None = None

    @property
    def lent(self) -> "TargetWeights":
        """As a server lends them to a draft. It is this very object if no adapter sets it apart."""
        if UNADAPTED_HEAD in self.tensors:
            return replace(self, tensors=self.tensors | {"head": self.tensors[UNADAPTED_HEAD]})
        return self

    @classmethod
    def load(cls, target: Target, roles: Iterable[str]) -> "TargetWeights":
        shards, roles = Shards(target), set(roles)
        tensors = by_role(target.shape, shards.names, shards.read, roles, target.name)
        if target.lora:
            tensors |= _adapted(tensors, target.shape, shards.names, LowRankUpdates(target.lora))
        if "mtp" in roles and target.shape.family.holds_its_head:
            tensors |= shards.head()
        return cls(target.shape, tensors, target)


def _adapted(
    tensors: dict[str, Tensor], shape: TargetShape, stored: Collection[str], updates: LowRankUpdates
) -> dict[str, Tensor]:
    """By role: those of the `tensors` that an adapter changes."""
    places = {"head": HEAD}
    if shape.family.mtp == "assistant" and any(role.startswith("kv.") for role in tensors):
        names = kv_names(shape.text, stored, tensor_names(stored, shape.tied_head)["embedding"])
        places |= {role: str(place_of(n.removesuffix(".weight"))) for role, n in names.items()}
    changed = {
        role: updates.added_to(tensors[role], place)
        for role, place in places.items()
        if role in tensors and place in updates.modules
    }
    if "head" in changed:
        changed[UNADAPTED_HEAD] = tensors["head"]
    return changed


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
