"""Write a commented cluster profile. What Slurm cannot tell is marked UNKNOWN."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import yaml

from slurm_factory.settings import Profile
from slurm_factory.sites import Site
from slurm_factory.survey import ClusterSurvey, ComputeNode, Partition, kept_from_jobs

from ..checks.gpus import Gpu
from .access import Access, choose_access, longest_seconds, open_partitions

_CONNECTION = ("host", "user", "port", "identity", "login_setup")
# Slurm takes a node whose size is not configured to have one megabyte.
_LEAST_MEGABYTES = 1024


@dataclass(frozen=True)
class Entry:
    """One key of the profile."""

    key: str
    value: object
    comment: str = ""
    is_known: bool = True
    """If not, `value` is only an example, and the line is commented out."""


def _unknown(key: str, example: object, comment: str) -> Entry:
    return Entry(key, example, f"UNKNOWN: {comment}", is_known=False)


def _time(seconds: int) -> str:
    days, minutes = divmod(seconds // 60, 24 * 60)
    clock = f"{minutes // 60:02}:{minutes % 60:02}:{seconds % 60:02}"
    if days:
        return f"{days}-{clock}"
    return clock


def _summary(survey: ClusterSurvey, access: Access) -> str:
    partition, limit = access.partition, longest_seconds(survey, access)
    said = f"{partition.name} ({len(partition.nodes)} nodes, {partition.gpus} GPUs"
    if limit:
        said += f", at most {_time(limit)}"
    if partition.settings.get("PreemptMode", "OFF") != "OFF":
        said += ", preemptible"
    return said + ")"


def _queue(survey: ClusterSurvey, access: Access, given: Profile) -> Iterator[Entry]:
    ways = open_partitions(survey, given)
    listed = ", ".join(_summary(survey, way) for way in ways)
    comment = f"Open to you: {listed}. For another, write a profile with --partition."
    yield Entry("partition", access.partition.name, comment)
    if access.association:
        accounts = ", ".join(survey.accounts)
        yield Entry("account", access.association["Account"], f"Your accounts: {accounts}.")
    elif not given.account:
        yield _unknown("account", "research", "sacctmgr lists no account. Many sites need none.")
    if access.qos and not access.is_default_qos:
        yield Entry("qos", access.qos)
    limit = longest_seconds(survey, access)
    if limit:
        yield Entry("max_time", _time(limit), "The dry run refuses a longer `time`.")
    else:
        yield Entry("max_time", "UNLIMITED", "Slurm names no limit.")
    for way in ways:
        # `on_end` goes there under the chain's account and QOS.
        is_alike = (way.association, way.qos) == (access.association, access.qos)
        if is_alike and access.partition.gpus and not way.partition.gpus:
            yield Entry("cpu_partition", way.partition.name, "For the jobs that need no GPU.")
            return


def _kind(node: ComputeNode) -> tuple[int, tuple[str, ...]]:
    """Its GPUs' number and types. Where the GRES has no type, a feature often names it."""
    named = (name for name in sorted(node.features) if Gpu.of(Profile(gpu_type=name)).gb)
    return node.gpus, node.gpu_types or tuple(named)[:1]


def _gpus(kind: tuple[int, tuple[str, ...]], is_alone: bool) -> Iterator[Entry]:
    count, types = kind
    yield Entry("gpus_per_node", count)
    if not count:
        return
    if len(types) != 1 or not is_alone:
        comment = "Slurm names no single type of GPU. Without one, the dry run checks no memory."
        yield _unknown("gpu_type", next(iter(types), "h100"), comment)
        return
    yield Entry("gpu_type", types[0])
    gb = Gpu.of(Profile(gpu_type=types[0])).gb
    if gb:
        yield _unknown("gpu_memory_gb", gb, f"Slurm does not say. The dry run assumes {gb:g} GB.")
    else:
        yield _unknown("gpu_memory_gb", 80, "the dry run does not know this type's memory.")


def _limited(size: int, partition: Partition, key: str) -> int:
    limit = partition.settings.get(key, "")
    if limit.isdecimal() and int(limit):
        return min(size, int(limit))
    return size


def _nodes(site: Site, survey: ClusterSurvey, partition: Partition) -> Iterator[Entry]:
    """The partition's most common kind of GPU node, at the size of the smallest such node."""
    candidates = [node for node in partition.nodes if node.gpus] or partition.nodes
    kinds = {node: _kind(node) for node in candidates}
    [(kind, _)] = Counter(kinds.values()).most_common(1)
    nodes = [node for node in candidates if kinds[node] == kind]
    others = [node for node in candidates if kinds[node] != kind]
    own = frozenset.intersection(*(node.features for node in nodes))
    own = own.difference(*(node.features for node in others))
    if others and own:
        yield Entry("constraint", min(own), "The partition has other kinds of node too.")
    elif others:
        comment = "the partition has several kinds of node, and no feature tells them apart."
        yield _unknown("constraint", "FEATURE", comment)
    yield from _gpus(kind, is_alone=bool(own) or all(kinds[n][1] == kind[1] for n in others))

    smallest = min(nodes, key=lambda node: node.megabytes)
    kept_cpus, kept_megabytes = kept_from_jobs(site, smallest)
    cpus = _limited(min(node.cpus for node in nodes) - kept_cpus, partition, "MaxCPUsPerNode")
    megabytes = _limited(smallest.megabytes - kept_megabytes, partition, "MaxMemPerNode")
    yield Entry("cpus_per_node", cpus, "A job asks for the share of these that its GPUs have.")
    if megabytes >= _LEAST_MEGABYTES:
        yield Entry("mem_gb_per_node", megabytes // 1024)
    else:
        yield Entry("mem", "0", "Slurm does not count this cluster's memory.")
    is_whole = (
        survey.config.get("SelectType") == "select/linear"
        or partition.settings.get("OverSubscribe") == "EXCLUSIVE"
    )
    yield Entry("whole_nodes", is_whole, "Whether every job gets its nodes to itself.")


def _runtime(survey: ClusterSurvey) -> Iterator[Entry]:
    if survey.runtimes:
        comment = f"The login node has {' and '.join(survey.runtimes)}."
        yield Entry("container_runtime", survey.runtimes[0], comment)
        return
    comment = (
        "UNKNOWN: the login node has neither pyxis nor Apptainer, though the compute nodes may. "
        "With `none`, a recipe's `container` is ignored, and `python` must have the engine."
    )
    yield Entry("container_runtime", "none", comment)
    yield _unknown("python", "/shared/venv/bin/python", "the Python that runs the steps.")


def _storage() -> Iterator[Entry]:
    yield _unknown("job_dir", "/shared/runs", "a large disk that all nodes see. Default: `runs`.")
    yield _unknown("cache_dir", "/shared/cache", "for weights and images. Default: in `job_dir`.")
    yield _unknown("hf_local", "/shared/models", "a mirror of the Hub's models, if there is one.")
    yield _unknown("offline", True, "whether the compute nodes lack a network.")
    comment = "variables that every task needs here."
    yield _unknown("environment", {"NCCL_SOCKET_IFNAME": "eth0"}, comment)


def sections_of(site: Site, survey: ClusterSurvey, given: Profile) -> list[list[Entry]]:
    """The profile's entries, in paragraphs. `given` holds what the user has said already.

    Slurm has the last word on the queue and the nodes, and the user on all else.
    """
    access = choose_access(survey, given)
    measured = [list(_queue(survey, access, given)), list(_nodes(site, survey, access.partition))]
    stated = given.model_dump(exclude_unset=True, exclude_none=True)
    for entry in (entry for section in measured for entry in section if entry.is_known):
        stated.pop(entry.key, None)
    found = [*measured, list(_runtime(survey)), list(_storage())]
    return [
        [Entry(key, value) for key, value in stated.items() if key in _CONNECTION],
        *([entry for entry in section if entry.key not in stated] for section in found),
        [Entry(key, value) for key, value in stated.items() if key not in _CONNECTION],
    ]


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="# ", subsequent_indent="# ")


def _lines(entry: Entry) -> list[str]:
    value = json.dumps(entry.value)
    if isinstance(entry.value, str) and entry.value.isprintable():
        value = yaml.safe_dump([entry.value], default_flow_style=True, width=10**6).strip()[1:-1]
    if entry.is_known:
        return [*_comment(entry.comment), f"{entry.key}: {value}"]
    return [*_comment(entry.comment), f"# {entry.key}: {value}"]


def profile_text(survey: ClusterSurvey, sections: Iterable[list[Entry]]) -> str:
    cluster, release = survey.config.get("ClusterName"), survey.config.get("SLURM_VERSION")
    heading = f"The cluster {cluster}, as its Slurm {release} describes it. "
    heading += "Fill in those of the lines marked UNKNOWN that apply."
    paragraphs = [_comment(heading)]
    paragraphs += [[line for entry in section for line in _lines(entry)] for section in sections]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"
