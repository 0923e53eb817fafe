"""The settings that fix a failure. A failure mode's `proposal` names one in `table`."""
