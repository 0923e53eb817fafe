"""The entry scripts, and the step behind each."""

from dataclasses import dataclass

from .bench.options import BenchOptions
from .declaration import StepOptions
from .dump.options import DumpOptions
from .query.options import QueryOptions
from .train.options import TrainOptions


@dataclass(frozen=True)
class Script:
    step: str
    """The folder under `steps`."""
    options: type[StepOptions]
    variant: str = ""
    """The engine or the algorithm that the script's name selects."""

    def engine(self, options: StepOptions) -> str | None:
        if isinstance(options, BenchOptions):
            return options.engine
        return None if isinstance(options, TrainOptions) else self.variant


SCRIPTS = {
    "common/hf/query.sh": Script("query", QueryOptions, "hf"),
    "common/eagle3/dump_offline_data_hf.sh": Script("dump", DumpOptions, "hf"),
    "common/eagle3/train_eagle.sh": Script("train", TrainOptions, "eagle3"),
    "common/specdec_bench/quick_check.sh": Script("bench", BenchOptions),
}
