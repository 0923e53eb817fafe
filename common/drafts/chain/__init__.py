"""What drafts that guess one token after another share: EAGLE3 and MTP."""
