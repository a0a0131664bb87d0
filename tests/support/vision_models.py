"""Tiny multimodal models with random weights."""

import os
import runpy
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from .models import COMMON

IMAGE_TOKEN = 3
IMAGE_TOKENS = 64
FOR_IMAGES = {"skip_tokenizer_init": False, "max_num_seqs": 2, "max_num_batched_tokens": 256}


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8))


def make_blip(directory):
    """BLIP-2, whose vision tower runs on a CPU with no other package."""
    tower = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    tower["initializer_range"] = 0.2
    config = transformers.Blip2Config(
        vision_config=tower | {"image_size": 32, "patch_size": 16},
        qformer_config=tower | {"encoder_hidden_size": 64},
        text_config=COMMON | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        num_query_tokens=IMAGE_TOKENS,
        image_token_index=IMAGE_TOKEN,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model = transformers.Blip2ForConditionalGeneration(config)
    torch.nn.init.normal_(model.query_tokens)
    model.save_pretrained(directory)
    images = transformers.BlipImageProcessor(size={"height": 32, "width": 32})
    transformers.Blip2Processor(
        images, _tokenizer(), num_query_tokens=IMAGE_TOKENS
    ).save_pretrained(directory)
    return directory


def make_qwen_vl(directory):
    """Qwen2.5-VL, for SGLang."""
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = _tokenizer(marks)
    tokenizer.chat_template = "<|vision_start|><|image_pad|><|vision_end|> 5"  # for the warm-up
    start, end, image, video = tokenizer.convert_tokens_to_ids(marks)
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [8, 12, 12]}
    tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=COMMON | {"rope_parameters": rope},
        vision_config=tower | {"out_hidden_size": 256, "initializer_range": 0.2},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    torch.manual_seed(0)
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(directory)
    transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
    ).save_pretrained(directory)
    return directory


def _tokenizer(last_words=()):
    numbers = map(str, range(4, COMMON["vocab_size"] - len(last_words)))
    words = ["<pad>", "<s>", "</s>", "<image>", *numbers, *last_words]
    tokenizer = Tokenizer(
        models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens={"image_token": "<image>"} if not last_words else list(last_words),
    )


def make_llama4(directory):
    """Its attention temperature rises from position 15 on, and the real models' from 8,191."""
    text = COMMON | {"head_dim": 64, "intermediate_size_mlp": 256, "max_position_embeddings": 65536}
    text |= {
        "moe_layers": [],
        "interleave_moe_layer_step": 100,
        "no_rope_layers": [1, 0, 1, 0],
        "floor_scale": 16,
    }
    tower = {
        "hidden_size": 32,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    tower |= {
        "image_size": 28,
        "vision_output_dim": 32,
        "projector_input_dim": 32,
        "projector_output_dim": 32,
    }
    torch.manual_seed(0)
    config = transformers.Llama4Config(text_config=text, vision_config=tower)
    transformers.Llama4ForConditionalGeneration(config).save_pretrained(directory)
    return directory


def do_without_torchvision():
    """For this process and its children. vLLM's Llama 4 imports two functions that need it."""
    directory = Path(__file__).with_name("no_torchvision")
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(directory), os.environ.get("PYTHONPATH")])
    )
    runpy.run_path(str(directory / "sitecustomize.py"))
