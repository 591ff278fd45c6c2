"""The memory, traffic and time that an arrangement takes."""
