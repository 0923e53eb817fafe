"""Expected failures of a site or a scheduler."""


class SiteError(Exception):
    """The machine or its scheduler could not be reached, or could not do what was asked."""


class RefusedError(SiteError):
    """The scheduler will not take a job as it is specified."""


class NoAnswerError(SiteError):
    """The scheduler or the machine did not answer. What was asked of it may still have happened."""
