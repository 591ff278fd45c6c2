"""LoRAs in any trainer's layout, read without torch. The runtime applies them."""
