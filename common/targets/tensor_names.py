"""Find the embedding, final norm and head among a checkpoint's tensor names."""

import re
from collections.abc import Collection

_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|embeddings?)\.weight")
NORM_NAMES = ("norm", "final_layernorm", "final_layer_norm", "ln_f", "norm_f", "embedding_norm")
_HEADS = ("lm_head", "embed_out", "output", "head")
# These have embeddings and heads of their own, so an ending alone could pick the wrong one.
_OTHER_TOWERS = re.compile(r"(^|[._])(vision|visual|audio|talker|code2wav|mtp|layers\.\d+)[._]")


def tensor_names(stored: Collection[str], tied_head: bool) -> dict[str, str]:
    """By role, for the roles that the checkpoint has."""
    of_text = [name for name in stored if not _OTHER_TOWERS.search(name)]
    matches = list(filter(None, map(_EMBEDDING.fullmatch, of_text)))
    if not matches:
        return {}
    embedding = min(matches, key=lambda match: (len(match[0]), match[0]))
    decoder = (embedding[1] or "").split(".")[:-1]
    # The head stands in the decoder, or in the nearest module around it that has one.
    scopes = [decoder[:length] for length in range(len(decoder), -1, -1)]
    candidates = {
        "embedding": [embedding[0]],
        "final_norm": [".".join([*decoder, name, "weight"]) for name in NORM_NAMES],
        "head": [".".join([*scope, name, "weight"]) for scope in scopes for name in _HEADS],
    }
    if tied_head:
        candidates["head"].append(embedding[0])
    found = {role: [name for name in names if name in stored] for role, names in candidates.items()}
    names = {role: present[0] for role, present in found.items() if present}
    biases = {f"{role}_bias": name.removesuffix("weight") + "bias" for role, name in names.items()}
    return names | {role: name for role, name in biases.items() if name in stored}
