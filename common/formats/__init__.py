"""The formats in which a run stores its data. The launcher reads them too."""
