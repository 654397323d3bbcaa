"""Settings for a tiny model of each architecture, and an oracle for its loss and gradient."""

import torch

from tests.helpers import gradient, own_logps

EXPERTS = {"num_experts_per_tok": 2, "head_dim": 8}
# Windows and chunks are longer than the start-up probe, and shorter than the tests' pairs.
FAST = {
    "llama": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 20},
    "gemma2": {
        "head_dim": 8,
        "sliding_window": 20,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
    },
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.7},
    "cohere": {"logit_scale": 0.4},
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "gpt_neox": {},
    "phi3": {},
    "mixtral": {"num_local_experts": 4, **EXPERTS},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
        **EXPERTS,
    },
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 20, **EXPERTS},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "first_k_dense_replace": 2,
    },
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
PLAIN = {
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    "llama4_text": {
        "attention_chunk_size": 20,
        "num_local_experts": 2,
        "intermediate_size_mlp": 48,
        "head_dim": 8,
    },
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 45},
}


def dpo_loss(logps):
    margins = 0.1 * (logps[:, 0] - logps[:, 1] - (logps[:, 0] - logps[:, 1]).detach() + 1)
    ranks = torch.arange(1, len(logps) + 1, device=logps.device)
    return -torch.nn.functional.logsigmoid(margins * ranks).mean()


def oracle(model, pairs):
    own_attention = model.config._attn_implementation
    model.set_attn_implementation("eager")
    logps = own_logps(model, pairs)
    dpo_loss(logps).backward()
    expected = logps.detach(), gradient(model)
    model.zero_grad()
    model.set_attn_implementation(own_attention)
    return expected
