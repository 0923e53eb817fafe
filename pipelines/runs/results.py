"""A benchmark's `results.json`, of any version, and its figures in words."""

import json
from collections.abc import Mapping
from typing import Any

from common.engines.protocol import Tree

METHOD_NAMES = {
    "none": "plain decoding",
    "ngram": "n-gram",
    "before": "draft, before",
    "draft": "draft",
}


def read_results(content: bytes) -> dict[str, Any]:
    """With the keys of the latest version."""
    results: dict[str, Any] = json.loads(content)
    if results["version"] > 1:
        return results
    for point in (results, *results["sweep"]):
        for figures in point["methods"].values():
            figures |= {"identical_or_near_tie": None, "speedup_withheld": None}
            if figures["speedup"] > figures["acceptance_length"]:
                why = "the timing gave more than the acceptance length allows"
                figures |= {"speedup": None, "speedup_ci95": None, "speedup_withheld": why}
    unknown = dict.fromkeys(("verdict", "failure", "revision", "top_p", "top_k", "tree"))
    return unknown | {"gates": [], "prompts_are_unseen": False} | results


def headline(results: Mapping[str, Any]) -> str:
    """Empty if only plain decoding was measured."""
    if results["verdict"]:
        return str(results["verdict"]["text"])
    draft = results["methods"].get("draft")
    if draft is None:
        return ""
    return f"On {results['engine']}, the draft's speed-up is {speed_in_words(draft)}."


def drafted_in_words(results: Mapping[str, Any]) -> str:
    return Tree(**results["tree"] or {}).in_words(results["draft_length"])


def speed_in_words(figures: Mapping[str, Any]) -> str:
    if figures["speedup"] is None:
        return "withheld"
    said = f"{figures['speedup']:.2f}×"
    if figures["speedup_ci95"]:
        said += " ({:.2f} to {:.2f})".format(*figures["speedup_ci95"])
    if figures["speedup"] < 1:
        said += ", slower"
    return said


def sameness_in_words(figures: Mapping[str, Any]) -> str:
    same, near = figures["identical_to_target"], figures["identical_or_near_tie"]
    said = f"output equals the target's on {same:.0%} of the prompts"
    if near is not None and near > same:
        said += f", and on {near:.0%} up to a tie within rounding"
    return said
