"""MIOpenDriver's convolution commands, run on the emulator. See docs/miopen.md."""
