"""FLUX.2 klein, 4B and 9B."""

from types import MappingProxyType

from app.errors import ModelError
from app.families.family import (
    Config,
    Configs,
    Family,
    Shapes,
    block_count,
    denoiser_shapes,
    vae_scale,
)

TEXT_LAYERS = (9, 18, 27)  # whose outputs, side by side, are the prompt's embedding
# One more than it reads, since a model's last hidden state has been through the final norm.
_LOADED_LAYERS = max(TEXT_LAYERS) + 1
_TEXT_WIDTH_4B = 7680
_PIPELINE_CLASSES = ("Flux2KleinPipeline", "Flux2KleinInpaintPipeline")


class Flux2(Family):
    name = "flux2"
    title = "FLUX.2 klein"
    worker = "app.worker.families.flux2"
    kinds = MappingProxyType({"flux2": "a FLUX.2 klein model"})
    networks = MappingProxyType(
        {
            "transformer": ("Flux2Transformer2DModel",),
            "text_encoder": ("Qwen3ForCausalLM", "Qwen3Model"),
            "vae": ("AutoencoderKLFlux2",),
        }
    )
    denoiser = "transformer"
    text_encoders = ("text_encoder",)
    tokenizers = ("tokenizer",)
    pipeline_options = ("is_distilled",)
    catalog_options = MappingProxyType({"is_distilled": True})
    exchange_overlap = MappingProxyType(
        {"transformer_blocks": 0.34, "single_transformer_blocks": 0.28}
    )
    half_precision = "bfloat16"
    loads_part_of_a_wrong_lora = True
    text_encoders_without_loras = text_encoders

    def kind_of_folder(self, pipeline_class: str | None, denoiser: Config) -> str:
        # The KV variant has the same networks, but was trained to attend in another way.
        if pipeline_class not in (None, *_PIPELINE_CLASSES):
            raise ModelError(
                f"The model is made for a {pipeline_class}, which is not supported. Use a plain "
                "klein model, such as klein-4b or klein-9b."
            )
        return "flux2"

    def kinds_of_file(self, shapes: Shapes) -> tuple[str, ...]:
        marks = {"txt_in.weight", "double_stream_modulation_img.lin.weight"}
        return ("flux2",) if marks <= denoiser_shapes(shapes).keys() else ()

    def default_base(self, shapes: Shapes) -> str:
        is_4b = denoiser_shapes(shapes)["txt_in.weight"][-1] == _TEXT_WIDTH_4B
        return "klein-4b" if is_4b else "klein-9b"

    def networks_in_file(self, shapes: Shapes) -> Configs:
        names = denoiser_shapes(shapes)
        return {
            "transformer": {
                "joint_attention_dim": names["txt_in.weight"][-1],
                "num_layers": block_count(names, "double_blocks"),
                "num_single_layers": block_count(names, "single_blocks"),
            }
        }

    def check(self, configs: Configs) -> None:
        transformer, encoder = configs["transformer"], configs["text_encoder"]
        channels = transformer.get("in_channels", 128)
        if channels != (packed := 4 * configs["vae"].get("latent_channels", 32)):
            raise ModelError(
                f"The transformer takes {channels} channels and the VAE gives {packed}. Use the "
                "model's own VAE."
            )
        width = len(TEXT_LAYERS) * encoder["hidden_size"]
        too_shallow = encoder["num_hidden_layers"] < max(TEXT_LAYERS)
        if too_shallow or transformer.get("joint_attention_dim") != width:
            raise ModelError(
                "The transformer was made for another text encoder. klein 4B needs Qwen3 4B, and "
                "klein 9B needs Qwen3 8B; FLUX.2 dev is not supported."
            )

    def size_multiple(self, configs: Configs) -> int:
        return 2 * vae_scale(configs["vae"])

    def text_tokens(self, configs: Configs) -> int:
        return int(min(512, configs["tokenizer"].get("model_max_length", 512)))

    def as_loaded(self, component: str, class_name: str, config: Config) -> tuple[str, Config]:
        """The text encoder is a language model, whose head and last layers are never read."""
        if component != "text_encoder":
            return class_name, config
        layers = min(_LOADED_LAYERS, config.get("num_hidden_layers", 0))
        shortened = {**config, "num_hidden_layers": layers, "use_cache": False}
        if config.get("layer_types"):
            shortened["layer_types"] = config["layer_types"][:layers]
        return "Qwen3Model", shortened
