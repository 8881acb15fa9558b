"""Writes a tiny pipeline with random weights, as diffusers saves one. What it draws is noise.

python examples/tiny_diffusion.py z-image /tmp/tiny-z-image
"""

import sys
from functools import partial

import diffusers
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from tokenizers import Tokenizer, models, pre_tokenizers, processors

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
CONTROLS += ["<|image_pad|>", "<|video_pad|>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else m.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TEXT = LAYERS | {"vocab_size": 300, "num_key_value_heads": 1, "head_dim": 8}


def byte_tokenizer():
    tokenizer = Tokenizer(models.BPE({name: at for at, name in enumerate(CONTROLS + BYTES)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(CONTROLS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=CONTROLS[0], chat_template=TEMPLATE
    )


def qwen3(layers):
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**TEXT, num_hidden_layers=layers))


def flow_scheduler():
    return diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)


def plain_vae(kind=diffusers.AutoencoderKL, **more):
    return kind(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[4, 4, 8, 8],
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=2,
        **more,
    )


def causal_vae(kind, **more):
    spread = {"latents_mean": [0.3, -0.7, 0.1, 0.9], "latents_std": [1.3, 2.7, 0.6, 1.9]}
    return kind(base_dim=4, z_dim=4, num_res_blocks=1, **spread, **more)


def z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=16,
        axes_dims=[8, 4, 4],
    )
    vae = plain_vae(scaling_factor=0.36, shift_factor=0.12)
    return diffusers.ZImagePipeline(flow_scheduler(), vae, qwen3(2), byte_tokenizer(), transformer)


def qwen_image(kind=diffusers.QwenImagePipeline):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"num_hidden_layers": 2, "rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 16, "fullatt_block_indexes": [0]},
        vision_start_token_id=3,
        vision_end_token_id=4,
        image_token_id=5,
        video_token_id=6,
    )
    parts, levels = {"tokenizer": byte_tokenizer()}, 3
    if kind is not diffusers.QwenImagePipeline:
        parts["processor"] = transformers.Qwen2VLProcessor(
            transformers.Qwen2VLImageProcessor(min_pixels=28**2, max_pixels=112**2),
            byte_tokenizer(),
            transformers.Qwen2VLVideoProcessor(),
        )
        levels = 4  # An edit always reads a million pixels, which this makes fewer rows of.
    sizes = {"dim_mult": [1] * (levels + 1), "temperal_downsample": [False] * levels}
    return kind(
        scheduler=flow_scheduler(),
        vae=causal_vae(diffusers.AutoencoderKLQwenImage, **sizes),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            num_layers=1,
            attention_head_dim=16,
            num_attention_heads=1,
            joint_attention_dim=16,
            axes_dims_rope=(8, 4, 4),
        ),
        **parts,
    )


def flux2_parts(**more):
    vae = plain_vae(diffusers.AutoencoderKLFlux2)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=48,
        axes_dims_rope=(4, 4, 4, 4),
        **more,
    )
    return {"scheduler": flow_scheduler(), "vae": vae, "transformer": transformer}


def flux2():
    config = transformers.Mistral3Config(
        text_config=TEXT | {"model_type": "mistral", "num_hidden_layers": 30},
        vision_config=LAYERS | {"model_type": "pixtral", "num_hidden_layers": 1, "head_dim": 8},
        image_token_index=7,
    )
    processor = transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(), byte_tokenizer(), chat_template=TEMPLATE
    )
    encoder = transformers.Mistral3ForConditionalGeneration(config)
    return diffusers.Flux2Pipeline(text_encoder=encoder, tokenizer=processor, **flux2_parts())


def flux2_klein(is_distilled=True):
    return diffusers.Flux2KleinPipeline(
        text_encoder=qwen3(27),
        tokenizer=byte_tokenizer(),
        is_distilled=is_distilled,
        **flux2_parts(guidance_embeds=False),
    )


def wan(transformers_count=1, is_5b=False):
    letters = ["<pad>", "</s>", "<unk>", "▁", *map(chr, range(33, 127))]
    tokenizer = Tokenizer(models.Unigram([(each, -1.0) for each in letters], 2))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    config = transformers.UMT5Config(
        vocab_size=len(letters), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 16, "num_layers": 1}
    denoisers = [
        diffusers.WanTransformer3DModel(**sizes, in_channels=4, out_channels=4, text_dim=16)
        for _ in range(transformers_count)
    ]
    patched = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    more = patched | {"is_residual": True} if is_5b else {}
    return diffusers.WanPipeline(
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
        ),
        transformers.UMT5EncoderModel(config),
        causal_vae(diffusers.AutoencoderKLWan, dim_mult=[1, 1, 1, 1], **more),
        diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        *denoisers,
        boundary_ratio=0.8 if transformers_count == 2 else None,
        expand_timesteps=is_5b,
    )


def stable_diffusion(kind=diffusers.StableDiffusionPipeline):
    names = [*BYTES, *(f"{each}</w>" for each in BYTES), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(
        {name: at for at, name in enumerate(names)}, [], model_max_length=77
    )
    layers = LAYERS | {"num_hidden_layers": 1}
    text = layers | {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513}
    vision = layers | {"image_size": 16, "patch_size": 8}
    checker = StableDiffusionSafetyChecker(
        transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=64,
        block_out_channels=(8, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=2,
    )
    return kind(
        plain_vae(),
        transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
        tokenizer,
        unet,
        diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1),
        checker,
        transformers.CLIPImageProcessor(size=16, crop_size=16),
    )


PIPELINES = {
    "z-image": z_image,
    "qwen-image": qwen_image,
    "qwen-image-edit": partial(qwen_image, diffusers.QwenImageEditPipeline),
    "qwen-image-edit-plus": partial(qwen_image, diffusers.QwenImageEditPlusPipeline),
    "flux2": flux2,
    "flux2-klein": flux2_klein,
    "flux2-klein-base": partial(flux2_klein, False),
    "wan": wan,
    "wan-2.2": partial(wan, 2),
    "wan-2.2-5b": partial(wan, is_5b=True),
    "stable-diffusion": stable_diffusion,
    "stable-diffusion-inpaint": partial(stable_diffusion, diffusers.StableDiffusionInpaintPipeline),
}


@torch.no_grad()
def write_checkpoint(name, folder, **options):
    torch.manual_seed(0)
    pipeline = PIPELINES[name]()
    # With the libraries' initial values a prompt hardly shows, and some weights are left empty.
    for part in pipeline.components.values():
        for weight in part.parameters() if isinstance(part, torch.nn.Module) else ():
            if weight.squeeze().ndim > 1 or weight.ndim == 2:
                weight.normal_(std=weight[0].numel() ** -0.5)
    pipeline.save_pretrained(folder, **options)
    return str(folder)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in PIPELINES:
        sys.exit(f"usage: tiny_diffusion.py {{{','.join(PIPELINES)}}} FOLDER")
    write_checkpoint(*sys.argv[1:])
