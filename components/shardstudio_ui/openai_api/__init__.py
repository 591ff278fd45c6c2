"""OpenAI's images API, and /health. docs/api.md describes them."""
