"""A request as a picture records it, and back."""
