"""The entry scripts, and the step behind each."""

from dataclasses import dataclass

from ..drafts.table import ALGORITHMS
from .bench.options import BenchOptions
from .declaration import StepOptions
from .dump.options import DumpOptions, TrtllmDumpOptions, VllmDumpOptions
from .query.options import QueryOptions, SglangQueryOptions, TrtllmQueryOptions, VllmQueryOptions
from .train.options import options_of_script
from .twin.options import TwinOptions


@dataclass(frozen=True)
class Script:
    step: str
    """The folder under `steps`."""
    options: type[StepOptions]
    variant: str = ""
    """The engine that the script's name selects."""
    fallback: str = ""
    """The engine to use in a container that lacks the script's own."""


SCRIPTS = {
    "common/hf/query.sh": Script("query", QueryOptions, "hf"),
    "common/vllm/query.sh": Script("query", VllmQueryOptions, "vllm"),
    "common/sglang/query.sh": Script("query", SglangQueryOptions, "sglang"),
    "common/tensorrt_llm/query.sh": Script("query", TrtllmQueryOptions, "trtllm"),
    "common/eagle3/dump_offline_data_hf.sh": Script("dump", DumpOptions, "hf"),
    "common/eagle3/dump_offline_data_vllm.sh": Script("dump", VllmDumpOptions, "vllm"),
    "common/eagle3/dump_offline_data.sh": Script("dump", TrtllmDumpOptions, "trtllm", "vllm"),
    **{each.script: Script("train", options_of_script(each)) for each in ALGORITHMS.values()},
    "common/specdec_bench/quick_check.sh": Script("bench", BenchOptions),
    "common/hf/twin.sh": Script("twin", TwinOptions),
}
