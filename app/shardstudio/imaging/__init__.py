"""Pictures, masks, simple control maps and PNG metadata. No torch."""
