"""vLLM for the query, the dump and the benchmark."""

from contextlib import AbstractContextManager

from ...notices import warn
from ..concurrency import DEFAULT_CONCURRENCY
from ..launch import Launch
from ..protocol import Speculation
from ..server.connection import Connection
from ..server.decoder import ServedDecoder
from ..server_options import VllmOptions
from .command import has_suffix_decoding, ranks_of, serve, speculation_flags, state_fault_of
from .dialect import dialect
from .states import extracting, serving_states

__all__ = ["baselines", "decoding", "extracting", "serving_states"]


def baselines() -> list[str]:
    if has_suffix_decoding():
        return ["ngram", "suffix"]
    return ["ngram"]


def _warn_of_partial_states(launch: Launch) -> None:
    """The benchmark goes on, since it measures what a user of these flags would get."""
    fault = state_fault_of(launch)
    if fault and launch.tensor_parallel > 1:
        warn(f"the draft gets other states than it was trained on: {fault}")


def decoding(launch: Launch) -> ServedDecoder:
    def connect(speculation: Speculation | None) -> AbstractContextManager[Connection]:
        # A query keeps a draft of the recipe's own: it only makes the query faster.
        if launch.measures:
            flags = speculation_flags(launch.flags, speculation)
        else:
            flags = launch.flags
        if speculation and speculation.reads_aux_states:
            _warn_of_partial_states(launch)
        return serve(launch.for_draft(speculation), flags)

    options = launch.flags.typed(VllmOptions)
    # Some requests wait in the server's queue, so that a finished one is replaced at once.
    batch = (options.max_num_seqs or 0) * 5 // 4
    return ServedDecoder(
        launch,
        dialect(timed=launch.measures),
        connect,
        ranks=ranks_of(launch),
        capacity=max(batch, DEFAULT_CONCURRENCY) * options.data_parallel_size,
        remembering=["suffix"],
    )
