"""DSpark: DFlash's backbone, and a correction of each token for the one drafted before it."""
