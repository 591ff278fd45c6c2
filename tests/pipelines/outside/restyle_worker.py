"""The worker's half of the pipeline in restyle.py."""

import diffusers

from shardstudio.runtime.pipelines import Call


def call(stack, inputs):
    arguments = {"image": inputs.image, "strength": inputs.amount}
    arguments["guidance_scale"] = inputs.guidance
    return Call(diffusers.StableDiffusionXLImg2ImgPipeline, arguments)
