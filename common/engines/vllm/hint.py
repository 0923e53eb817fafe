"""The command with which a user serves a draft. No heavy import: the launcher prints it too."""

import json
import shlex
from collections.abc import Sequence


def serve_command(
    model: str, flags: Sequence[str], method: str, draft: str, length: int, is_whole_model: bool
) -> str:
    named = {} if is_whole_model else {"model": draft}
    config = json.dumps({"method": method} | named | {"num_speculative_tokens": length})
    served = draft if is_whole_model else model
    return shlex.join(["vllm", "serve", served, *flags, "--speculative-config", config])
