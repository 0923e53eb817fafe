"""DFlash 2: DFlash with convolutions over a block's slots, and a selector among candidates."""
