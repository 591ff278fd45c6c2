"""The processes that the engine starts, and what each kind does."""
