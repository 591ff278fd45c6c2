"""What the families with a Qwen text encoder share in encoding a prompt."""

import re
from collections.abc import Sequence
from typing import Any

import transformers
from PIL import Image

from shardstudio.checkpoints import Stack
from shardstudio.requests.prepared import EditInputs, Prepared
from shardstudio.runtime.families import FamilyRuntime

_PICTURE_TOKEN = re.compile(r"<\|(?=(?:image_pad|video_pad|vision_start|vision_end)\|>)")
# All that a pipeline asks of it is the length of its system message.
_CHAT = "{{ '<|im_start|>system\\n' + messages[0].content[0].text + '<|im_end|>\\n' }}"


def picture_processor(cls: Any, tokenizer: Any, **options: Any) -> Any:
    """transformers' own also insists on one for videos, which needs torchvision."""

    class ForPictures(cls):
        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

        def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str) -> None:
            super().__init__(image_processor, tokenizer, chat_template=chat_template)

    return ForPictures(transformers.Qwen2VLImageProcessorPil(**options), tokenizer, _CHAT)


class QwenTextRuntime(FamilyRuntime):
    template_tokens = 5  # that count against the limit, beside a prompt's own

    def texts(self, stack: Stack, inputs: Prepared, prompt: str) -> dict[str, str | None]:
        texts = {"prompt": prompt}
        if inputs.guidance > 1:
            texts["negative_prompt"] = inputs.negative_prompt
        # Typed in a prompt, a picture's marks would be taken for a picture.
        return {name: _PICTURE_TOKEN.sub("< |", text) for name, text in texts.items()}

    def seen_pictures(self, inputs: Prepared) -> Sequence[Image.Image]:
        return inputs.references if isinstance(inputs, EditInputs) else ()

    def token_count(self, pipe: Any, text: str) -> int:
        return len(_tokenizer(pipe).encode(text)) + self.template_tokens

    def padded_length(self, pipe: Any, stack: Stack, text: str | None) -> int:
        """For a pipeline that pads to its limit. A few tokens more, as joined words may differ."""
        return min(stack.text_tokens, self.token_count(pipe, text or "") + 8)

    def cut_short(self, pipe: Any, stack: Stack, text: str | None) -> str:
        """For a pipeline that has no limit of its own."""
        tokenizer, most = _tokenizer(pipe), stack.text_tokens - self.template_tokens
        ids = tokenizer.encode(text)
        return tokenizer.decode(ids[:most]) if len(ids) > most else text or ""


def _tokenizer(pipe: Any) -> Any:
    return getattr(pipe, "tokenizer", None) or pipe.processor.tokenizer
