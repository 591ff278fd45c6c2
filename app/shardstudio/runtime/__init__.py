"""A planned pipeline on its devices. It needs torch, and no worker process."""
