"""The worker's half of the pipeline in restyle.py."""

import diffusers


def pipeline_class(stack, inputs):
    return diffusers.StableDiffusionXLImg2ImgPipeline


def arguments(pipe, inputs):
    return {"image": inputs.image, "strength": inputs.amount}
