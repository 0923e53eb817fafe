"""Ask Slurm what a cluster has: its partitions and nodes, and the caller's accounts and limits."""

import re
from dataclasses import dataclass

from .errors import SiteError
from .sites import Site

Record = dict[str, str]
"""One line of `scontrol --oneliner` or `sacctmgr`, by field."""


@dataclass(frozen=True)
class ComputeNode:
    name: str
    cpus: int
    megabytes: int
    gpus: int
    gpu_types: tuple[str, ...]
    """As its GRES names them. Empty where the site gives its GPUs no type."""
    features: frozenset[str]


@dataclass(frozen=True)
class Partition:
    name: str
    settings: Record
    nodes: list[ComputeNode]

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    def admits(self, kind: str, name: str) -> bool:
        """Whether it takes jobs of this account, QOS or group. `kind` is as in `AllowAccounts`."""
        allowed = self.settings.get(f"Allow{kind}", "ALL").split(",")
        denied = self.settings.get(f"Deny{kind}", "").split(",")
        return ("ALL" in allowed or name in allowed) and name not in denied


@dataclass(frozen=True)
class ClusterSurvey:
    config: Record
    partitions: list[Partition]
    groups: list[str]
    """The caller's Unix groups."""
    associations: list[Record]
    """The caller's, with those of the default account first. Empty without accounting."""
    qos_by_name: dict[str, Record]
    runtimes: list[str]
    """The container runtimes that the login node has."""

    @property
    def accounts(self) -> list[str]:
        """The caller's accounts, the default one first."""
        return list(dict.fromkeys(association["Account"] for association in self.associations))


def _ask(site: Site, *command: str) -> str:
    result = site.run(command)
    if result.status:
        raise SiteError(f"cannot ask Slurm: {command[0]} failed: {result.errors}")
    return result.output


def _ask_if_there(site: Site, *command: str) -> str:
    """Nothing, if the program is missing or fails. `env` makes the first a failure too."""
    result = site.run(["env", *command])
    if result.status:
        return ""
    return result.output


def _accounting(site: Site, fields: str, *what: str) -> list[Record]:
    command = ["sacctmgr", "--noheader", "--parsable2", "show", *what, f"format={fields}"]
    lines = _ask_if_there(site, *command).splitlines()
    return [dict(zip(fields.split(","), line.split("|"), strict=False)) for line in lines]


def _record(line: str) -> Record:
    return dict(re.findall(r"(\w+)=(\S*)", line))


def parse_gres(gres: str) -> tuple[int, tuple[str, ...]]:
    """The number and the types of the GPUs in, say, `gpu:h100:4(S:0),gpu:h100:4(S:1),shard:64`."""
    count, types = 0, set()
    for entry in re.sub(r"\([^)]*\)", "", gres).split(","):
        name, *rest = entry.split(":")
        if name != "gpu":
            continue
        if rest and rest[-1].isdecimal():
            count += int(rest.pop())
        else:
            count += 1
        types |= set(rest) - {"no_consume"}
    return count, tuple(sorted(types))


def _number(text: str) -> int:
    return int(re.sub(r"\D", "", text) or 0)


def _partitions(site: Site) -> list[Partition]:
    listed = _ask(site, "sinfo", "--noheader", "--Node", "--format=%R|%N|%c|%m|%G|%f")
    nodes: dict[str, list[ComputeNode]] = {}
    for line in listed.splitlines():
        if line.count("|") == 5:
            partition, name, cpus, megabytes, gres, features = line.split("|")
            named = frozenset(features.split(",")) - {"(null)"}
            node = ComputeNode(name, _number(cpus), _number(megabytes), *parse_gres(gres), named)
            nodes.setdefault(partition, []).append(node)
    shown = _ask(site, "scontrol", "--oneliner", "show", "partition")
    records = {record.get("PartitionName"): record for record in map(_record, shown.splitlines())}
    return [Partition(name, records.get(name, {}), its) for name, its in nodes.items()]


def _associations(site: Site, user: str, cluster: str) -> list[Record]:
    fields = "Account,Partition,QOS,DefaultQOS,MaxWall"
    found = _accounting(site, fields, "association", f"user={user}", f"cluster={cluster}")
    defaults = [
        each["DefaultAccount"] for each in _accounting(site, "DefaultAccount", "user", user)
    ]
    return sorted(found, key=lambda association: association["Account"] not in defaults)


def _runtimes(site: Site) -> list[str]:
    found = []
    # Slurm lists its plugins' options with its own.
    if "--container-image" in _ask_if_there(site, "srun", "--help"):
        found.append("pyxis")
    if _ask_if_there(site, "apptainer", "--version"):
        found.append("apptainer")
    return found


def survey(site: Site) -> ClusterSurvey:
    """It only reads, and submits no job."""
    shown = _ask(site, "scontrol", "show", "config")
    config = dict(re.findall(r"^(\w+) += (.*)$", shown, re.MULTILINE))
    user = _ask_if_there(site, "id", "-un").strip()
    qos_records = _accounting(site, "Name,MaxWall,Flags", "qos")
    return ClusterSurvey(
        config=config,
        partitions=_partitions(site),
        groups=_ask_if_there(site, "id", "-Gn").split(),
        associations=_associations(site, user, config.get("ClusterName", "")),
        qos_by_name={qos["Name"]: qos for qos in qos_records},
        runtimes=_runtimes(site),
    )


def kept_from_jobs(site: Site, node: ComputeNode) -> tuple[int, int]:
    """The CPUs and the megabytes that the node keeps for the system, and sinfo still counts."""
    record = _record(_ask(site, "scontrol", "--oneliner", "show", "node", node.name))
    cores = _number(record.get("CoreSpecCount", "")) * _number(record.get("ThreadsPerCore", "1"))
    if "CPUEfctv" in record:
        cores = node.cpus - _number(record["CPUEfctv"])
    return cores, _number(record.get("MemSpecLimit", ""))
