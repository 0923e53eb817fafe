"""What a node does for training before its ranks start: complete a dump, or serve states."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...data.manifest import has_manifest, read_manifest
from ...drafts.table import Algorithm
from ...engines.flags import Flags
from ...engines.launch import Launch
from ...engines.table import ENGINES
from ...errors import StepError
from ...options.declaration import Content, options_of
from ...targets.target import Target
from ..dump.options import DumpOptions
from ..job import Job
from ..table import SCRIPTS
from .options import TrainOptions

STATES_URL = "DRAFTLINE_STATES_URL"
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def live_target(options: TrainOptions) -> Target:
    name = options.model.model_name_or_path
    folder = Path(options.data.data_path or "")
    if not name and has_manifest(folder):
        name = read_manifest(folder, "conversations").settings["model"]
    if not name:
        said = f"{folder} does not name its model: set model.model_name_or_path"
        raise StepError("bad-argument", said)
    return Target(name, options.model.trust_remote_code)


def dump_options(options: TrainOptions, algorithm: Algorithm | None = None) -> DumpOptions:
    """Those of a dump that would give training the same samples."""
    layers = options.asked_layers if algorithm else None
    named = {"aux_layers": algorithm.option_group} if algorithm else {}
    listed = {"aux_layers": ",".join(str(layer - 1) for layer in layers)} if layers else {}
    values: dict[str, Any] = {
        "input_data": options.data.data_path,
        "max_seq_len": options.training.training_seq_len,
        "debug_max_num_conversations": options.data.num_samples,
    }
    values.update(named | listed)
    return DumpOptions.model_construct(**values)


def live_layers(options: TrainOptions, algorithm: Algorithm, target: Target) -> list[int]:
    return dump_options(options, algorithm).layers_of(target.shape)


def launch_of(options: TrainOptions, target: Target) -> Launch:
    data, length = options.data, options.training.training_seq_len
    return Launch(target, Flags.dashed(data.engine_args), length, data.engine_gpus)


def _dump_command(options: TrainOptions, algorithm: Algorithm) -> list[str]:
    """A dump that exists is continued with its own engine and settings."""
    data, folder = options.data, Path(options.data.offline_data_path)
    engine, made = str(data.engine), dump_options(options, algorithm).marked(Content)
    if has_manifest(folder):
        manifest = read_manifest(folder, "hidden-states")
        engine, made = manifest.facts["engine"], manifest.settings
    own, flags = (
        {o.name: made.get(o.name) or None for o in options_of(model) if o.mark(Content)}
        for model in (DumpOptions, ENGINES[engine].options)
    )
    flags |= {
        "model": made.get("model") or live_target(options).name,
        "trust_remote_code": options.model.trust_remote_code,
        "tensor_parallel_size": data.engine_gpus,
    }
    own |= {
        "input_data": data.data_path,
        "output_dir": folder,
        "max_truncated_share": data.max_truncated_share,
    }
    script = next(name for name, s in SCRIPTS.items() if (s.step, s.variant) == ("dump", engine))
    words = [
        *(Flags.dashed(flags) | Flags.dashed(data.engine_args)).words,
        "--",
        *Flags.dashed(own).words,
    ]
    return [sys.executable, "-P", "-m", str(__package__).rpartition(".")[0], script, *words]


def _complete_dump(options: TrainOptions, algorithm: Algorithm, job: Job) -> None:
    """Each node is one element of it. In a process of its own, which gives the GPUs back."""
    alone = {"NODES": 1, "NODE_RANK": 0, "RANK": 0, "PROCESSES": 1}
    share = {"ELEMENT": job.node_rank, "ELEMENTS": job.nodes}
    quiet = {"PROGRESS_FILE": ""} if job.node_rank else {}
    variables = {f"DRAFTLINE_{k}": str(v) for k, v in {**alone, **share, **quiet}.items()}
    print(f"making the states that {options.data.offline_data_path} lacks", flush=True)
    command = _dump_command(options, algorithm)
    if status := subprocess.run(command, env=os.environ | variables, check=False).returncode:
        sys.exit(status if status > 0 else 128 - status)


def _set_gpus_aside(wanted: int) -> str | None:
    """The last of this node's, which the ranks will not see. None where there is no GPU."""
    import torch

    if not (count := torch.cuda.device_count()):
        return None
    if count <= wanted:
        said = f"vLLM takes {wanted} of this node's {count} GPUs, which leaves none for training"
        raise StepError("bad-argument", f"{said}. Ask for more, or set data.engine=hf.")
    names = (os.environ.get(_VISIBLE) or ",".join(map(str, range(count)))).split(",")
    os.environ[_VISIBLE] = ",".join(names[:-wanted])
    return ",".join(names[-wanted:])


@contextmanager
def around(options: TrainOptions, job: Job, _: str) -> Iterator[None]:
    data, algorithm = options.data, options.algorithm
    if data.offline_data_path and data.on_missing == "generate":
        _complete_dump(options, algorithm, job)
    if data.offline_data_path or data.engine == "hf":
        yield
        return
    devices = _set_gpus_aside(data.engine_gpus)
    from ...engines.vllm.states import serving_states

    target, patience = live_target(options), job.progress.watchdog.seconds_for("loading")
    launch = replace(launch_of(options, target), devices=devices, startup_seconds=patience)
    with serving_states(launch, live_layers(options, algorithm, target)) as connection:
        assert connection.process
        os.environ[STATES_URL] = connection.process.url
        yield
