"""From a recipe's text to a `Recipe`, with the place of every value kept."""
