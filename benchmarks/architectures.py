"""Small builds of many architectures, from their libraries' own configs. Nothing is downloaded."""

import functools

import torch
import transformers as hf
from torch import nn

from .meter import Job, mean_square, seed

ARCHITECTURES = {}
"""By name: the kind, the library, and a function that returns the same fresh job each time."""

VOCABULARY = 320
IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
STACK |= {"intermediate_size": 160}
GROUPED = {**STACK, "num_key_value_heads": 2, "head_dim": 16}
TWO_STACKS = {"d_model": 64, "encoder_ffn_dim": 160, "decoder_ffn_dim": 160}
TWO_STACKS |= {"encoder_layers": 2, "encoder_attention_heads": 4}
TWO_STACKS |= {"decoder_layers": 2, "decoder_attention_heads": 4}


def add(kind, library, name, build):
    def seeded():
        seed(0)
        job = build()
        for module in job.model.train().modules():
            if getattr(getattr(module, "config", None), "use_cache", False):
                module.config.use_cache = False  # As checkpointing does. A cache is an output.
        return job

    ARCHITECTURES[name] = kind, library, seeded


def text(rows=6, length=96):
    ids = torch.randint(3, VOCABULARY, (rows, length))
    mask = torch.ones_like(ids)
    mask[1, length // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def pictures(side=64):
    return {"pixel_values": torch.randn(8, 3, side, side), "labels": torch.randint(2, (8,))}


def scenes():
    boxes = torch.tensor([[0.5, 0.5, 0.2, 0.3], [0.3, 0.6, 0.1, 0.2]])
    labels = [{"class_labels": torch.tensor([0, 1]), "boxes": boxes} for _ in range(4)]
    return {"pixel_values": torch.randn(4, 3, 96, 96), "labels": labels}


def segments():
    return {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.randint(2, (4, 96, 96))}


def waves():
    return {"input_values": torch.randn(4, 4000), "labels": torch.randint(3, 30, (4, 8))}


def speech():
    return {"input_features": torch.randn(4, 16, 256), "labels": text(4, 32)["input_ids"]}


def spectrograms():
    return {"input_values": torch.randn(6, 160, 64), "labels": torch.randint(2, (6,))}


def captioned():
    ids = text(8, 32)["input_ids"]
    return {"input_ids": ids, "pixel_values": torch.randn(8, 3, 64, 64), "return_loss": True}


def from_transformers(kind, head, batch, **settings_by_name):
    def build(name, settings):
        model = getattr(hf, f"AutoModel{head}").from_config(
            hf.AutoConfig.for_model(name, **settings)
        )
        return Job(model, batch(), lambda output: output.loss)

    for name, settings in settings_by_name.items():
        add(kind, "transformers", name, functools.partial(build, name, settings))


def with_ids(**settings_by_name):
    return {name: IDS | settings for name, settings in settings_by_name.items()}


from_transformers(
    "decoder",
    "ForCausalLM",
    text,
    **with_ids(
        gpt2={"n_embd": 64, "n_layer": 4, "n_head": 4},
        llama=GROUPED,
        mistral=GROUPED | {"sliding_window": 32},
        qwen3=GROUPED,
        gemma2=GROUPED | {"sliding_window": 32},
        phi3=STACK,
        gpt_neox=STACK,
        opt={"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "ffn_dim": 160},
        bloom={"hidden_size": 64, "n_layer": 4, "n_head": 4},
        falcon={"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4},
    ),
)
from_transformers(
    "encoder",
    "ForMaskedLM",
    text,
    **with_ids(
        bert=STACK,
        roberta=STACK,
        albert=STACK | {"embedding_size": 32},
        distilbert={"dim": 64, "n_layers": 4, "n_heads": 4, "hidden_dim": 160},
        modernbert=STACK | {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 32},
        longformer=STACK | {"attention_window": 32},
        **{"deberta-v2": STACK | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}},
    ),
)
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 160, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0}
from_transformers("encoder-decoder", "ForSeq2SeqLM", text, **with_ids(t5=T5, bart=TWO_STACKS))
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 16, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
from_transformers(
    "mixture of experts",
    "ForCausalLM",
    text,
    **with_ids(
        mixtral=GROUPED | {"num_local_experts": 4, "output_router_logits": True},
        qwen3_moe=GROUPED | EXPERTS | {"num_experts": 4},
        deepseek_v3=STACK | EXPERTS | LATENT | {"n_routed_experts": 4, "first_k_dense_replace": 1},
    ),
)
from_transformers(
    "mixture of experts",
    "ForSeq2SeqLM",
    text,
    **with_ids(
        switch_transformers=T5
        | {"num_decoder_layers": 2, "num_experts": 4}
        | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    ),
)
SCAN = {"hidden_size": 64, "num_hidden_layers": 3, "state_size": 8}
from_transformers(
    "state-space",
    "ForCausalLM",
    functools.partial(text, 8, 32),
    **with_ids(
        mamba=SCAN,
        mamba2=SCAN | {"num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 16},
        rwkv={"hidden_size": 64, "num_hidden_layers": 3, "context_length": 32},
    ),
)
CONVOLVED = {"conv_dim": (32, 32, 32), "conv_stride": (5, 4, 2), "conv_kernel": (10, 4, 2)}
CONVOLVED |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4, "vocab_size": 32}
from_transformers("audio", "ForCTC", waves, wav2vec2=STACK | CONVOLVED, hubert=STACK | CONVOLVED)
WHISPER = {"num_mel_bins": 16, "max_source_positions": 128, "decoder_start_token_id": 1}
from_transformers("audio", "ForSpeechSeq2Seq", speech, whisper=IDS | TWO_STACKS | WHISPER)
from_transformers(
    "audio",
    "ForAudioClassification",
    spectrograms,
    **{"audio-spectrogram-transformer": STACK | {"max_length": 160, "num_mel_bins": 64}},
)
PATCHES = {"image_size": 64, "patch_size": 8}
from_transformers(
    "vision",
    "ForImageClassification",
    pictures,
    vit=STACK | PATCHES,
    swin={"image_size": 64, "embed_dim": 24, "depths": [2, 2], "num_heads": [2, 4]}
    | {"window_size": 4},
    convnext={"hidden_sizes": [24, 32, 48, 64], "depths": [2, 2, 2, 1], "drop_path_rate": 0.1},
    mobilenet_v2={"depth_multiplier": 0.35},
)
from_transformers(
    "vision",
    "ForSemanticSegmentation",
    segments,
    segformer={"hidden_sizes": [16, 32, 40, 64], "decoder_hidden_size": 48},
)
from_transformers(
    "vision", "", captioned, clip={"text_config": IDS | STACK, "vision_config": STACK | PATCHES}
)
BACKBONE = {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [16, 32, 48, 64]}
BACKBONE |= {"depths": [1, 1, 1, 1], "out_features": ["stage4"]}
DETECTOR = TWO_STACKS | {"backbone_config": BACKBONE, "num_queries": 100}
from_transformers(
    "detection",
    "ForObjectDetection",
    scenes,
    detr=DETECTOR,
    deformable_detr=DETECTOR | {"num_feature_levels": 1},
    yolos=STACK | {"image_size": [96, 96], "patch_size": 8, "num_detection_tokens": 16},
)


def from_timm(name, **settings):
    def build():
        import timm

        model = timm.create_model(name, num_classes=10, **settings)
        return Job(model, torch.randn(16, 3, 96, 96))

    add("vision", "timm", name, build)


from_timm("resnet10t", channels=(16, 32, 48, 64))
from_timm("efficientnet_b0", drop_path_rate=0.1)
from_timm("regnety_002")
from_timm("densenet121", growth_rate=8, block_config=(3, 4, 4, 3))
from_timm("gmlp_ti16_224", img_size=96)
from_timm("eva02_tiny_patch14_224", img_size=96, patch_size=12, embed_dim=96, depth=4)
from_timm("mobilevit_xxs")


def from_diffusers(kind, name, batch, **settings):
    def build():
        import diffusers

        model = getattr(diffusers, name)(**settings)
        return Job(model, batch(), lambda output: mean_square(output.sample))

    add(kind, "diffusers", name, build)


def noisy(key="sample", **more):
    return {key: torch.randn(4, 4, 24, 24), "timestep": torch.randint(1000, (4,)), **more}


UNET = {"in_channels": 4, "out_channels": 4, "block_out_channels": (16, 32), "norm_num_groups": 8}
from_diffusers(
    "diffusion U-Net",
    "UNet2DModel",
    noisy,
    **UNET,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
from_diffusers(
    "diffusion U-Net",
    "UNet2DConditionModel",
    lambda: noisy(encoder_hidden_states=torch.randn(4, 12, 32)),
    **UNET,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    cross_attention_dim=32,
    attention_head_dim=2,
)
from_diffusers(
    "autoencoder",
    "AutoencoderKL",
    lambda: {"sample": torch.randn(4, 4, 32, 32), "sample_posterior": True},
    **UNET,
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
)
HEADS = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 3, "in_channels": 4}
from_diffusers(
    "diffusion transformer",
    "DiTTransformer2DModel",
    lambda: noisy("hidden_states", class_labels=torch.randint(10, (4,))),
    **HEADS,
    sample_size=24,
    num_embeds_ada_norm=10,
)


def prompted():
    return {
        "encoder_hidden_states": torch.randn(4, 12, 32),
        "pooled_projections": torch.randn(4, 32),
    }


JOINT = HEADS | {"joint_attention_dim": 32, "pooled_projection_dim": 32}
from_diffusers(
    "diffusion transformer",
    "SD3Transformer2DModel",
    lambda: noisy("hidden_states", **prompted()),
    **JOINT,
    sample_size=24,
    out_channels=4,
    caption_projection_dim=64,
    pos_embed_max_size=16,
)
from_diffusers(
    "diffusion transformer",
    "FluxTransformer2DModel",
    lambda: {
        "hidden_states": torch.randn(4, 144, 4),
        "timestep": torch.rand(4),
        "img_ids": torch.rand(144, 3),
        "txt_ids": torch.rand(12, 3),
        **prompted(),
    },
    **JOINT,
    num_single_layers=2,
    axes_dims_rope=(4, 4, 8),
)


def recurrent(kind):
    model = kind(32, 48, num_layers=3, dropout=0.1, batch_first=True)
    return Job(model, torch.randn(32, 48, 32), lambda output: mean_square(output[0]))


add("recurrent", "torch", "LSTM", functools.partial(recurrent, nn.LSTM))
add("recurrent", "torch", "GRU", functools.partial(recurrent, nn.GRU))
