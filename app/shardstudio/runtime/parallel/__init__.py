"""The hooks of the strategies in which several ranks work on one picture."""
