"""What the tests' fork server does once, so that hundreds of workers need not.

The app cannot ask for this: the fork server looks in the current folder first, where a user may
have an app.py of their own.
"""

import gc

import diffusers
import torch
import transformers

import tests.forking
from shardstudio.runtime import virtual
from shardstudio.worker.services import measuring

gc.set_threshold(20_000)
vars(measuring).update(tests.forking.BRIEF_MEASURING)
torch.compile(torch.neg, backend="eager")  # imports the rest of Dynamo
virtual.install([])  # registers the backend with torch
for name in ("Flux2KleinPipeline", "FluxPipeline", "FluxKontextPipeline", "FluxFillPipeline"):
    getattr(diffusers, name)  # both libraries import a class when it is first named
for name in ("Qwen3ForCausalLM", "T5EncoderModel", "CLIPTokenizer", "T5Tokenizer"):
    getattr(transformers, name)
