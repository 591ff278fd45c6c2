"""LoRAs in any trainer's layout, read without torch. app/worker/loras/ applies them."""
