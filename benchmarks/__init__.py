"""Speed, as ratios from one run. The docs give each figure beside what it measures."""
