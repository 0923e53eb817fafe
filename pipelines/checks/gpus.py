"""The GPUs that a task gets, and the ranks that its engine lays over them."""

import re
from dataclasses import dataclass

from common.engines.table import ENGINES
from slurm_factory.settings import Profile

from ..plan.plan import Plan
from ..plan.tasks import PlannedTask

# Compute capability, and the most memory that the type is sold with, in GB.
_TYPES: dict[str, tuple[float | None, float]] = {
    "v100": (7.0, 32),
    "t4": (7.5, 16),
    "a100": (8.0, 80),
    "a800": (8.0, 80),
    "a10": (8.6, 24),
    "a10g": (8.6, 24),
    "a40": (8.6, 48),
    "a6000": (8.6, 48),
    "l4": (8.9, 24),
    "l40": (8.9, 48),
    "l40s": (8.9, 48),
    "h100": (9.0, 80),
    "h800": (9.0, 80),
    "h200": (9.0, 141),
    "gh200": (9.0, 144),
    "b100": (10.0, 192),
    "b200": (10.0, 192),
    "gb200": (10.0, 192),
    "b300": (10.3, 288),
    "gb300": (10.3, 288),
    "mi300x": (None, 192),
}


@dataclass(frozen=True)
class Gpu:
    """One of the site's GPUs. None is unknown."""

    capability: float | None
    gb: float | None

    @classmethod
    def of(cls, profile: Profile) -> "Gpu":
        """Sites write a type in many ways: `h100`, `NVIDIA H100`, `a100-sxm4-40gb`."""
        words = re.findall(r"[a-z0-9]+", (profile.gpu_type or "").lower())
        capability, usual = next((_TYPES[word] for word in words if word in _TYPES), (None, None))
        named = next((int(w[:-2]) for w in words if re.fullmatch(r"[1-9][0-9]{1,3}gb", w)), None)
        return cls(capability, profile.gpu_memory_gb or named or usual)


@dataclass(frozen=True)
class Ranks:
    tensor: int
    pipeline: int
    data: int
    is_server: bool
    nodes: int
    """Those that the engine can use."""
    gpus_per_node: int | None
    """None where a task asks for no GRES, and the profile does not say what a node has."""

    @classmethod
    def of(cls, task: PlannedTask, plan: Plan) -> "Ranks | None":
        """None for a task with no engine, or with a size that is at fault."""
        engine, tensor = plan.engine(task), task.value("tensor_parallel_size")
        if not (engine and tensor and task.source.slurm_is_sound):
            return None
        slurm, is_server = task.source.slurm, ENGINES[engine].is_server
        whole_node = slurm.gpus_per_node is None
        return cls(
            tensor,
            task.value("pipeline_parallel_size") or 1,
            task.value("data_parallel_size") or 1,
            is_server,
            slurm.nodes if is_server else 1,
            plan.recipe.profile.gpus_per_node if whole_node else slurm.gpus_per_node,
        )

    @property
    def count(self) -> int:
        return self.tensor * self.pipeline * self.data

    @property
    def gpus(self) -> int:
        return self.nodes * (self.gpus_per_node or 0)

    @property
    def holders(self) -> int:
        """The GPUs over which the weights can be spread. transformers takes all that it sees."""
        return self.count if self.is_server else self.gpus

    def __str__(self) -> str:
        sizes = {"pipeline": self.pipeline, "data": self.data}
        more = "".join(f" × {name} parallel size {n}" for name, n in sizes.items() if n > 1)
        return f"tensor parallel size {self.tensor}{more}"
