"""Speed, as ratios from one run. The docs give each figure beside what it measures."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
