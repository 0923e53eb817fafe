"""From a recipe to tasks, their edges and their jobs. Nothing here has a side effect."""
