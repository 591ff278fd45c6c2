"""The web server round Gradio: who is asking, what they may have, and our own routes."""
