"""What to run: recipes, checks, runs and the command line. It never imports torch."""

__version__ = "0.1.0"
