"""Tiny models with random weights, and transformers' own answers to compare with."""

import random

import torch
import transformers

from gpuplan.launcher.doctor.tiny_tokenizer import VOCAB_SIZE, byte_tokenizer

WINDOW = 8
SIZES = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    # Large, so that attention is far from uniform and a wrong mask or position shows in the logits.
    "initializer_range": 0.25,
}
GROUPED = SIZES | {"num_key_value_heads": 2}
MIXED = GROUPED | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = MIXED | {"head_dim": 16, "query_pre_attn_scalar": 9}
GPT2 = {"n_embd": 48, "n_layer": 4, "n_head": 4, "n_positions": 512, "initializer_range": 0.25}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
IDS = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IMAGE_TOKEN = {"image_token_id": 7}
DELTA = GROUPED | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 32}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
LATENT = (
    SIZES
    | ROUTED
    | {
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 12,
        "v_head_dim": 10,
    }
)
# Its heads differ by layer, its last two layers read others' caches, and each layer has an embedding of its own.
GEMMA4 = GROUPED | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "sliding_window": WINDOW,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "initializer_range": 0.1,
}
# As the larger ones are.
GEMMA4_MOE = MIXED | {
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "initializer_range": 0.1,
}
LFM2 = GROUPED | {"layer_types": ["conv", "conv", "full_attention", "conv"]}
LLAMA4 = GROUPED | {
    "head_dim": 16,
    "intermediate_size": 32,
    "intermediate_size_mlp": 96,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    "attention_chunk_size": WINDOW,
    "floor_scale": 4,
    "attn_scale": 0.5,
}
QWEN_VL = GROUPED | {"head_dim": 12, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 2, 2]}}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}


def _with_tower(text, vision):
    return {"text_config": IDS | text, "vision_config": vision}


FAMILIES = {
    "bloom": {"hidden_size": 48, "n_layer": 4, "n_head": 6, "initializer_range": 0.25},
    "cohere": GROUPED,
    "cohere2": MIXED,
    "gemma": GROUPED | {"head_dim": 16},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA,
    "gemma3": {"text_config": GEMMA | {"vocab_size": VOCAB_SIZE}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "glm4": GROUPED | {"head_dim": 16},
    "gpt2": GPT2,
    "gpt_bigcode": GPT2,
    "gpt_neox": SIZES | {"hidden_size": 64},
    "granite": GROUPED | {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.2},
    "idefics3": _with_tower(GROUPED, VISION) | IMAGE_TOKEN,
    "llama": GROUPED,
    "llava": _with_tower(GROUPED, VISION | {"model_type": "clip_vision_model"}) | {"vision_feature_layer": -1},
    "ministral": MIXED | {"head_dim": 16},
    "ministral3": GROUPED | {"head_dim": 16},
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "mistral3": {
        "text_config": GROUPED | {"vocab_size": VOCAB_SIZE, "model_type": "mistral", "head_dim": 16},
        "vision_config": VISION | {"model_type": "pixtral"},
    },
    "mixtral": GROUPED | {"num_local_experts": 4},
    "olmo": GROUPED,
    "olmo2": GROUPED,
    "olmo3": MIXED,
    "olmoe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2},
    "opt": {
        "hidden_size": 48,
        "word_embed_proj_dim": 48,
        "ffn_dim": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "init_std": 0.25,
    },
    "phi": GROUPED,
    "phi3": GROUPED | {"sliding_window": WINDOW},
    "qwen2": GROUPED,
    "qwen2_moe": GROUPED | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3": GROUPED | {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": GROUPED | EXPERTS,
    "smollm3": GROUPED,
    "smolvlm": _with_tower(GROUPED, VISION) | IMAGE_TOKEN,
    "stablelm": GROUPED | {"hidden_size": 64},
    "starcoder2": GROUPED | {"sliding_window": WINDOW},
    # These are traced.
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1},
    "gemma4": _with_tower(GEMMA4_MOE, VISION | {"num_key_value_heads": 2, "position_embedding_size": 16}),
    "gemma4_text": GEMMA4,
    "glm4_moe": GROUPED | ROUTED | {"head_dim": 16},
    "glm4_moe_lite": LATENT,
    "gpt_oss": MIXED
    | {"head_dim": 16, "hidden_size": 64, "intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoehybrid": GROUPED
    | {
        "layer_types": ["mamba", "mamba", "attention", "mamba"],
        "mamba_n_heads": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "num_local_experts": 4,
        "intermediate_size": 32,
        "shared_intermediate_size": 32,
    },
    "lfm2": LFM2,
    "lfm2_moe": LFM2 | EXPERTS,
    "llama4": _with_tower(
        LLAMA4, VISION | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
    ),
    "llama4_text": LLAMA4 | {"num_experts_per_tok": 2},
    "minimax_m2": GROUPED | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "nemotron_h": {key: value for key, value in GROUPED.items() if key != "num_hidden_layers"}
    | ROUTED
    | {
        "hybrid_override_pattern": "ME*-M",
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 12,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 32,
    },
    "qwen2_5_vl": _with_tower(QWEN_VL, QWEN_VISION),
    "qwen3_5": _with_tower(DELTA, QWEN_VISION),
    "qwen3_5_moe": _with_tower(DELTA | SHARED_EXPERT, QWEN_VISION),
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT,
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | SHARED_EXPERT,
    "qwen3_vl": _with_tower(QWEN_VL, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": _with_tower(QWEN_VL | EXPERTS, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    # These take the `generate` backend.
    "t5": {
        "d_model": 48,
        "d_kv": 12,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
        "initializer_factor": 3.0,
    },
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.5},
}


def save_tiny(folder, family, **changes):
    config = transformers.AutoConfig.for_model(family, **IDS | FAMILIES.get(family, GROUPED) | changes)
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    with torch.no_grad():  # norms start as ones and biases as zeros, which would hide their being skipped
        for parameter in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            parameter.add_(0.2 * torch.randn_like(parameter))
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # a state that fades slowly, so that a wrong one shows
                parameter.uniform_(-4, -1)
            elif name.endswith("proj_bias"):
                parameter.normal_(0, 0.2)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def teach(folder, prompts, reply, tokenizer=None):
    """Save a tiny model in `folder` that has learnt to follow each prompt with `reply`, or with its own of a list.

    All are tokens.
    """
    replies = [reply] * len(prompts) if isinstance(reply[0], int) else reply
    tokenizer = tokenizer or byte_tokenizer()
    ids = {"vocab_size": len(tokenizer), "eos_token_id": replies[0][-1], "bos_token_id": None}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**GROUPED | ids | {"num_hidden_layers": 2, "initializer_range": 0.05})
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(300):
        pairs = zip(prompts, replies, strict=True)
        logits = torch.cat([model(torch.tensor([[*p, *r[:-1]]])).logits[0, -len(r) :] for p, r in pairs])
        targets = torch.tensor([token for one in replies for token in one])
        losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        if losses.max() < 0.3:
            break
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    assert losses.max() < 0.3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _auto_class(config):
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


class Plain:
    """One row at a time through `generate`, in float32, with eager attention."""

    def __init__(self, source):
        auto = _auto_class(transformers.AutoConfig.from_pretrained(source))
        self.model = auto.from_pretrained(source, dtype=torch.float32, attn_implementation="eager", use_kernels=False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def generate(self, prompt, new_tokens, **settings):
        """The new tokens, and the logits that each was chosen from."""
        tokens = torch.tensor([list(prompt)])
        output = self.model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=new_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
        return tuple(output.sequences[0, -len(output.logits) :].tolist()), torch.cat(output.logits)

    def chat(self, text, new_tokens):
        prompt = self.tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        tokens, _ = self.generate(prompt["input_ids"], new_tokens)
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()


def prompts(count, seed=0, longest=60):
    """Of uneven lengths, most beyond the window, and two in three with a shared start."""
    rng = random.Random(seed)
    start = [rng.randrange(8, VOCAB_SIZE) for _ in range(11)]
    own = ([rng.randrange(8, VOCAB_SIZE) for _ in range(rng.randint(1, longest))] for _ in range(count))
    return [tuple(start * (n % 3 > 0) + tokens) for n, tokens in enumerate(own)]


def sentences(count, seed=0):
    rng = random.Random(seed)
    words = ["fever", "cough", "no", "since", "Tuesday", "pain", "mild", "naïve", "{x}"]
    return [f"{n}: " + " ".join(rng.choices(words, k=rng.randint(1, 12))) for n in range(count)]
