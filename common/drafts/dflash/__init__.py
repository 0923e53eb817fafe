"""DFlash: a block of tokens drafted at once, from mask tokens over the target's states."""
