"""A server that runs already, and speaks OpenAI's completions API."""

import os

from ..launch import Launch
from ..server.connection import visiting
from ..server.decoder import ServedDecoder
from .dialect import dialect

# Others may be using it.
_CAPACITY = 64


def decoding(launch: Launch) -> ServedDecoder:
    url = str(launch.url).rstrip("/").removesuffix("/v1")
    key = launch.flags.value("api_key") or os.environ.get("OPENAI_API_KEY")
    return ServedDecoder(
        launch, dialect(timed=False), lambda _: visiting(url, key), capacity=_CAPACITY
    )
