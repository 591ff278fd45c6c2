"""Brings weights from their files to the devices, and keeps them there or streams them."""
