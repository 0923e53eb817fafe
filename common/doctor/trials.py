"""Try the likely causes on the target's own answers, and keep those that bring acceptance back."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..drafts.distilled_draft import DistilledDraft
from ..drafts.folder import DraftFolder
from ..drafts.losses import OUTSIDE
from ..drafts.network import RotaryDraftNetwork
from ..errors import BrokenRowError, StepError
from ..notices import warn
from ..targets.chat import Chat
from ..targets.target import Target
from ..targets.weights import TargetWeights
from .answers import Answerer, Text, far_in, questions_of
from .diagnosis import DraftFault
from .mismatches import Mismatch, Mismatches
from .options import USUAL_CONTEXT, DoctorOptions
from .origins import OTHER_TARGET_FIX, Original, chat_formats, original_target
from .scoring import AcceptedCounts, Changes, Scorer, is_lower

_TRAIN_ON_LONG = "Train it further on long conversations, with start_from and a larger max_seq_len"
_MOST_ROUNDS = 4
_LEAST_COVERED = 0.75
_LONG_PROMPT = 1024
# A context counts as too long if the draft gets fewer than this share of its tokens accepted there.
_LEAST_SHARE_KEPT = 0.5


class Trials:
    """One draft on one target. Each kind of trial keeps the cures that those before it found."""

    def __init__(
        self,
        options: DoctorOptions,
        folder: DraftFolder,
        draft: DistilledDraft,
        target: TargetWeights,
        say: Callable[[str], None],
    ) -> None:
        assert target.source
        assert folder.algorithm
        self._options, self._folder, self._target, self._say = options, folder, target.source, say
        self._questions = questions_of(options, self._target)
        self._chat = Chat(self._target, options.chat_template, options.chat_template_kwargs)
        self._mismatches, self._layers = None, list(draft.layers)
        if isinstance(draft.model, RotaryDraftNetwork) and not folder.algorithm.is_part_of_target:
            self._mismatches = Mismatches(folder, draft.model, target)
            self._layers = self._mismatches.layers
        say(f"The target answers {len(self._questions)} prompts")
        self._answerer = Answerer(options, self._target)
        self._scorer, self._changes = Scorer(draft, self._answerer.device), Changes()
        self.texts = self._answerer.answer(self._chat, self._questions)
        self._samples = self._answerer.samples(self.texts, self._layers)
        self.as_stored = self._scorer.acceptance(self._samples, self._changes)
        self.cured = self.as_stored
        """With the changes to the draft that have helped so far."""

    def run(self) -> Iterator[DraftFault]:
        yield from self._coverage()
        yield from self._settings()
        original = original_target(self._options, self._folder, self._target)
        yield from self._formats(original)
        yield from self._short_context()
        yield from self._long_context()
        if original:
            yield from self._other_target(original.name, original.folder)

    def _acceptance_on(self, texts: Sequence[Text]) -> AcceptedCounts:
        return self._scorer.acceptance(self._answerer.samples(texts, self._layers), self._changes)

    def _with_figures(self, cause: str, text: str, fix: str, after: AcceptedCounts) -> DraftFault:
        before = self.cured.length
        return DraftFault(cause, text, fix, acceptance_before=before, acceptance_after=after.length)

    def _coverage(self) -> Iterator[DraftFault]:
        answered = torch.tensor([token for t in self.texts for token in t.ids[len(t.prompt) :]])
        covered = float((self._scorer.draft.draft_ids.cpu()[answered] != OUTSIDE).float().mean())
        if covered < _LEAST_COVERED:
            text = f"only {covered:.0%} of the answers' tokens are in the draft's vocabulary"
            fix = (
                "Train a draft on prompts of this kind and language, or with more draft_vocab_size"
            )
            yield DraftFault("coverage", text, fix)

    def _best_trial(self, trials: Sequence[Mismatch]) -> Mismatch | None:
        """The one that lowers the loss most. Of two that are about as good, the earlier one."""
        now = self._scorer.losses(self._samples, self._changes)
        best, lowest, tied = None, now, None
        for trial in trials:
            losses = self._scorer.losses(self._samples, trial.changes)
            if is_lower(losses, lowest):
                best, lowest = trial, losses
            elif trial.wins_a_tie and not is_lower(now, losses):
                tied = trial
        return best or tied

    def _settings(self) -> Iterator[DraftFault]:
        """A draft may have several faults, so each cure starts a new round."""
        if self._mismatches is None:
            return
        longest = max(len(text.ids) for text in self.texts)
        found: dict[str, DraftFault] = {}
        for _ in range(_MOST_ROUNDS):
            trials = list(self._mismatches.trials(self._changes, longest))
            self._say(f"Trying {len(trials)} changes to the draft's layers, rope and layout")
            best = self._best_trial(trials)
            if best is None:
                break
            after = self._scorer.acceptance(self._samples, best.changes)
            diagnosis = self._with_figures(best.cause, best.text, best.fix, after)
            # A later cure of the same setting replaces the earlier one.
            setting = best.fix.partition(":")[0]
            if setting in found:
                diagnosis = replace(diagnosis, acceptance_before=found[setting].acceptance_before)
            found[setting], self._changes, self.cured = diagnosis, best.changes, after
        yield from found.values()

    def _formats(self, original: Original | None) -> Iterator[DraftFault]:
        seen = [self._chat.text_of(self._questions[0], True)]
        best, found = self.cured, None
        for other in chat_formats(self._options, self._folder, self._target, original):
            try:
                chat = Chat(self._target, other.template_file, other.arguments)
                rendered = chat.text_of(self._questions[0], True)
                if rendered in seen:
                    continue
                seen.append(rendered)
                self._say(f"Trying whether {other.text}")
                after = self._acceptance_on(self._answerer.answer(chat, self._questions))
            except (StepError, BrokenRowError) as error:
                warn(f"could not try whether {other.text}: {error}")
                continue
            # The smaller changes come first, and a later one must clearly beat them.
            if after.is_far_above(best):
                best, found = after, self._with_figures(other.cause, other.text, other.fix, after)
        if found:
            yield found

    def _short_context(self) -> Iterator[DraftFault]:
        if max(len(text.prompt) for text in self.texts) < _LONG_PROMPT:
            return
        self._say("Trying the same answers after shorter prompts")
        after = self._acceptance_on([text.shortened() for text in self.texts])
        if after.is_far_above(self.cured):
            text = "it does far better on the same answers once their prompts are cut short"
            yield self._with_figures("long-context", text, _TRAIN_ON_LONG, after)

    def _long_context(self) -> Iterator[DraftFault]:
        """Unless the user has said that they serve this length, a fall is only a note."""
        length = min(self._options.context or USUAL_CONTEXT, self._answerer.length)
        # As many answers as fit into its second half.
        ends = itertools.accumulate(len(text.ids) for text in self.texts)
        count = sum(end <= length / 2 for end in ends)
        if count == 0:
            return
        self._say(f"Trying the same answers at the end of {length} tokens")
        far = self._answerer.samples([far_in(self.texts[:count], length)], self._layers)
        near = self._scorer.acceptance(self._samples[:count], self._changes).length
        there = self._scorer.acceptance(far, self._changes).length
        enough = 1 + _LEAST_SHARE_KEPT * (near - 1)
        if there >= enough:
            return
        found = DraftFault(
            "long-context",
            f"near {length} tokens of context, its acceptance length falls from {near:.2f} to "
            f"{there:.2f}",
            _TRAIN_ON_LONG,
            is_note=self._options.context is None,
        )
        if self._mismatches:
            for window in self._mismatches.windows(self._changes, length // 2):
                after = self._scorer.acceptance(far, window.changes).length
                if after >= max(enough, found.acceptance_after or 0):
                    found = replace(
                        found, fix=window.fix, acceptance_before=there, acceptance_after=after
                    )
        yield found

    def _other_target(self, name: str, folder: Path) -> Iterator[DraftFault]:
        """It comes last, since the other model takes the target's place in memory."""
        self._say(f"Trying it on {name}")
        other, options = Target(str(folder), self._options.trust_remote_code), self._options
        draft = self._folder.load(other)
        assert isinstance(draft, DistilledDraft)
        del self._answerer
        self._answerer = Answerer(options, other)
        self._scorer = Scorer(draft, self._answerer.device)
        chat = Chat(other, options.chat_template, options.chat_template_kwargs)
        after = self._acceptance_on(self._answerer.answer(chat, self._questions))
        if after.is_far_above(self.cured):
            text = f"it fits {name} far better than this target"
            yield self._with_figures("target", text, OTHER_TARGET_FIX, after)
