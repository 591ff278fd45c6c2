"""The Gradio page and API. Nothing else imports Gradio."""
