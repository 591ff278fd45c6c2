"""Patterns for the names that people give their files, which tell what no header does."""

# The ends of a word in a name such as "klein9bkvfp8" or "kleinMixKv", and none in "rebase".
START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?i:(?<=klein)|(?<=image)|(?<=\db)))"
END = (
    r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z])"
    r"|(?=(?i:(?:(?:nv|mx)?fp|bf|nf|int|q|v)\d)))"
)
# What follows the model's name in that of a published file: its precision, or nothing.
AS_PUBLISHED = r"(?i:[\W_](?:(?:(?:nv|mx)?fp|b?f|nf|int|(?:ud[\W_])?i?q)\d|(?:safetensors|sft)$))"


def word(pattern: str) -> str:
    """In any case."""
    return f"{START}(?i:{pattern}){END}"
