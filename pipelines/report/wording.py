"""A benchmark's figures in words, for the terminal and the report."""

from common.formats.results import MethodFigures, Results, Tree

METHOD_NAMES = {
    "none": "plain decoding",
    "ngram": "n-gram",
    "before": "draft, before",
    "draft": "draft",
}


def headline(results: Results) -> str:
    """Empty if only plain decoding was measured."""
    if results.verdict:
        return results.verdict.text
    draft = results.draft
    if draft is None:
        return ""
    return f"On {results.engine}, the draft's speed-up is {speed_in_words(draft)}."


def drafted_in_words(results: Results) -> str:
    return (results.tree or Tree()).in_words(results.draft_length)


def speed_in_words(figures: MethodFigures) -> str:
    if figures.speedup is None:
        return "withheld"
    said = f"{figures.speedup:.2f}×"
    if figures.speedup_ci95:
        said += " ({:.2f} to {:.2f})".format(*figures.speedup_ci95)
    if figures.speedup < 1:
        said += ", slower"
    return said


def sameness_in_words(figures: MethodFigures) -> str:
    same, near = figures.identical_to_target, figures.identical_or_near_tie
    said = f"output equals the target's on {same:.0%} of the prompts"
    if near is not None and near > same:
        said += f", and on {near:.0%} up to a tie within rounding"
    return said
