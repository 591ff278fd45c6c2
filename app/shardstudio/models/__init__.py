"""What all families of models have in common."""
