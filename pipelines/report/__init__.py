"""What is said about a run that has ended: its figures, its forecast and `report.html`."""
