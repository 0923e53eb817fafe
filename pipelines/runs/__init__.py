"""From a recipe to a plan, from a plan to a run, and what became of it."""
