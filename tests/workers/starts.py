"""Every kind of model that a run can start from, made by transformers and peft alone."""

import json
import warnings

import peft
import torch
import transformers as tf

from tests.helpers import VOCABULARY, make_model, make_tokenizer

TEXT = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8},
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"initializer_range": 0.1, "pad_token_id": 1},
}
VISION = {
    **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "image_size": 16, "patch_size": 8},
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
LINEAR_ATTENTION = {
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    "layer_types": ["linear_attention", "full_attention"],
}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
MULTIMODAL = {
    "gemma3": ({}, VISION, {"mm_tokens_per_image": 4}),
    "llava_next": ({"model_type": "llama"}, VISION, {}),
    "mistral3": ({"model_type": "mistral"}, VISION | {"head_dim": 8}, {}),
    "qwen2_5_vl": (MROPE, QWEN_VISION | {"out_hidden_size": 32}, {}),
    "qwen3_5": (LINEAR_ATTENTION, QWEN_VISION | {"out_hidden_size": 32}, {}),
}
EMBEDDINGS = ["embed_tokens", "lm_head"]
ADAPTERS = {
    # The base, the number of tokens to add, and peft's settings.
    "saved-embeddings": ("llama", 0, {}),
    "added-tokens": ("llama", 3, {"modules_to_save": EMBEDDINGS}),
    "added-frozen-tokens": ("tied", 3, {}),
    "replaced-tied-head": ("tied", 0, {"modules_to_save": ["lm_head"]}),
    "adapted-embeddings": ("tied", 0, {"target_modules": EMBEDDINGS}),
    "trained-tokens": ("tied", 0, {"trainable_token_indices": [5, 9]}),
    "dora": ("llama", 0, {"use_dora": True}),
    "gemma3-adapter": ("gemma3", 0, {}),
    "mistral3-adapter": ("mistral3", 0, {"modules_to_save": ["multi_modal_projector"]}),
    "qwen3_5-adapter": ("qwen3_5", 0, {"target_modules": r".*(language_model.*q_proj|qkv)"}),
    "qwen3_5-text-adapter": ("qwen3_5", 0, {}),
}


def save_base(folder, kind, **shape):
    if kind in MULTIMODAL:
        text, vision, rest = MULTIMODAL[kind]
        parts = {"text_config": TEXT | text | shape, "vision_config": dict(vision)}
        torch.manual_seed(0)
        model = tf.AutoModelForImageTextToText.from_config(
            tf.AutoConfig.for_model(kind, **parts, **rest)
        )
    else:
        model = make_model(tie_word_embeddings=kind == "tied", **shape)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    if kind in MULTIMODAL:
        (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 16}}))
    return folder


def save_start(folder, kind, **shape):
    """The folder to start from, and the class that loads its base."""
    family, added, options = ADAPTERS.get(kind, (kind, 0, None))
    whole = family in MULTIMODAL and "text" not in kind
    auto = tf.AutoModelForImageTextToText if whole else tf.AutoModelForCausalLM
    base = save_base(folder / "base", family, **shape)
    if options is None:
        return base, auto
    torch.manual_seed(1)
    model = auto.from_pretrained(base)
    model.resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
    if saves := bool(added or kind == "saved-embeddings"):
        model.get_input_embeddings().weight.data[100:] += 0.3
    settings = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | options
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, peft.LoraConfig(**settings))
        for weight in model.parameters():
            weight.data += 0.05 * weight.requires_grad * torch.randn_like(weight)
        model.save_pretrained(folder / "adapter", save_embedding_layers=saves)
    return folder / "adapter", auto


def loaded(folder, auto, kind=""):
    """As a user would load it. No weight may be missing."""
    if not (folder / "adapter_config.json").exists():
        model, report = auto.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"] and not report["mismatched_keys"]
        return model
    base = auto.from_pretrained(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path)
    base.resize_token_embeddings(VOCABULARY + ADAPTERS.get(kind, (0, 0))[1], mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(base, folder).eval()
