"""What joins the language and the emulator."""
