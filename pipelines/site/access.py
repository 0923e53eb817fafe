"""Which partition the caller's jobs should go to, under which account, and for how long."""

from collections.abc import Iterator
from dataclasses import dataclass

from common.errors import did_you_mean
from slurm_factory.settings import Profile, seconds_of
from slurm_factory.survey import ClusterSurvey, Partition, Record

from ..findings import CommandError

# What Slurm gives a job whose association has no default.
_USUAL_QOS = "normal"


@dataclass(frozen=True)
class Access:
    """One way in which the caller may submit to a partition."""

    partition: Partition
    association: Record
    """Empty on a cluster without accounting."""
    qos: str | None
    is_default_qos: bool


def _ways(survey: ClusterSurvey, partition: Partition, given: Profile) -> Iterator[Access]:
    """The default account and the default QOS come first."""
    if not survey.associations:
        yield Access(partition, {}, given.qos, is_default_qos=given.qos is None)
    for association in survey.associations:
        account = association["Account"]
        is_for_it = association["Partition"] in ("", partition.name)
        if not (is_for_it and given.account in (None, account)):
            continue
        if not partition.admits("Accounts", account):
            continue
        default = association["DefaultQOS"] or _USUAL_QOS
        names = sorted(association["QOS"].split(","), key=lambda name: name != default)
        for name in names:
            if given.qos in (None, name) and partition.admits("Qos", name):
                is_default = name == default and given.qos is None
                yield Access(partition, association, name or None, is_default)


def open_partitions(survey: ClusterSurvey, given: Profile) -> list[Access]:
    """The partitions that take the caller's jobs, with the best one for training a draft first."""
    found = []
    for partition in survey.partitions:
        is_up = partition.settings.get("State", "UP") == "UP"
        needs_more = "YES" in (partition.settings.get(key) for key in ("RootOnly", "ReqResv"))
        is_member = any(partition.admits("Groups", group) for group in survey.groups or [""])
        access = next(_ways(survey, partition, given), None)
        if access and is_up and is_member and not needs_more:
            found.append(access)

    def merit(access: Access) -> tuple[int, ...]:
        partition, limit = access.partition, longest_seconds(survey, access)
        is_default = partition.settings.get("Default") == "YES"
        is_safe = partition.settings.get("PreemptMode", "OFF") == "OFF"
        # A partition for debugging may well be the default one.
        lasts = limit is None or limit >= 4 * 3600
        return bool(partition.gpus), lasts, is_default, is_safe, partition.gpus

    return sorted(found, key=merit, reverse=True)


def choose_access(survey: ClusterSurvey, given: Profile) -> Access:
    """The partition that `given` names, or else the best one."""
    by_name = {access.partition.name: access for access in open_partitions(survey, given)}
    if not by_name:
        accounts = ", ".join(survey.accounts)
        raise CommandError(f"no partition takes your jobs. Your accounts: {accounts or 'none'}")
    name = given.partition or next(iter(by_name))
    if name not in by_name:
        hint = did_you_mean(name, by_name, f"these do: {', '.join(by_name)}")
        raise CommandError(f"no partition {name} takes your jobs; {hint}")
    return by_name[name]


def longest_seconds(survey: ClusterSurvey, access: Access) -> int | None:
    """The longest time limit that Slurm accepts, or None if there is none.

    Of the limits in accounting, the first that is set counts: the partition's QOS, the job's QOS,
    the association. The partition's own limit holds too, unless a QOS has leave to pass it.
    """
    names = (access.partition.settings.get("QoS"), access.qos)
    qos_records = [survey.qos_by_name[name] for name in names if name in survey.qos_by_name]
    walls = [record.get("MaxWall") for record in (*qos_records, access.association)]
    limits = [next(filter(None, walls), "UNLIMITED")]
    if not any("PartitionTimeLimit" in qos.get("Flags", "") for qos in qos_records):
        limits.append(access.partition.settings.get("MaxTime", "UNLIMITED"))
    return min(filter(None, map(seconds_of, limits)), default=None)
