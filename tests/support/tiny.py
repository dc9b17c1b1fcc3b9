"""Tiny random models of each family, with a small real tokenizer, and rows to train them on."""

import copy
import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<s>", "<|im_start|>", "<|im_end|>"]
WORDS = (  # noqa: SIM905
    "lamp water seed pump leaf root light tank basil mint soil pod grows needs holds turns fills slowly daily green "
    "the a of in and when why how user assistant system"
).split()
VOCAB_SIZE = 384
# Shorter than most rows, so that a window that is not applied shows.
WINDOW = 5

# Only the second width fills whole NF4 blocks, so a 4-bit model has both kinds of layer.
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SIZES | {"num_key_value_heads": 2}
_GEMMA = _GROUPED | {"head_dim": 8, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": ("llama", _GROUPED | {"tie_word_embeddings": True}),
    "mistral": ("mistral", _GROUPED | {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 16}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _GEMMA),
    "phi3": ("phi3", _GROUPED | {"sliding_window": WINDOW}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}),
    "neox": ("gpt_neox", _SIZES),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "falcon": ("falcon", {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}),
    "mixtral": ("mixtral", _GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 2}),
}
_TWO_KINDS = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_QWEN35 = _GROUPED | _TWO_KINDS | {"head_dim": 16, "rope_parameters": _QWEN_ROPE | {"partial_rotary_factor": 0.5}}
_QWEN35 |= {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_GEMMA4 = _GEMMA | {"global_head_dim": 16, "final_logit_softcapping": 2.0, "vocab_size_per_layer_input": VOCAB_SIZE}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 8}
# Wrappers, mixtures of experts and hybrids, in the classes that their publishers use.
RECENT_FAMILIES = {
    "qwen3.5": ("qwen3_5", {"text_config": _QWEN35, "vision_config": _QWEN_TOWER}),
    "qwen3.5-moe": (
        "qwen3_5_moe",
        {
            "text_config": _QWEN35 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 24},
            "vision_config": _QWEN_TOWER,
        },
    ),
    "qwen3-moe": ("qwen3_moe", _GROUPED | _QWEN_EXPERTS),
    "qwen3-vl": (
        "qwen3_vl",
        {
            "text_config": _GROUPED | {"head_dim": 8, "rope_parameters": _QWEN_ROPE},
            "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        },
    ),
    "gemma3-wrapper": (
        "gemma3",
        {"text_config": _GEMMA, "vision_config": _TOWER | {"image_size": 4, "patch_size": 2}, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "gemma4",
        {
            "text_config": _GEMMA4
            | {"num_hidden_layers": 4, "layer_types": 2 * _GEMMA["layer_types"], "num_kv_shared_layers": 2}
            | {"hidden_size_per_layer_input": 8},
            "vision_config": _GEMMA4_TOWER,
            "audio_config": _TOWER | {"output_proj_dims": 16, "subsampling_conv_channels": [4, 4]},
        },
    ),
    "gemma4-moe": (
        "gemma4",
        {
            "text_config": _GEMMA4
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
            | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
            "vision_config": _GEMMA4_TOWER,
        },
    ),
    "ministral3": (
        "mistral3",
        {
            "text_config": _GROUPED
            | {"model_type": "ministral3", "head_dim": 8, "max_position_embeddings": 512}
            | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1}},
            "vision_config": _TOWER | {"head_dim": 8, "image_size": 4, "patch_size": 2},
            "tie_word_embeddings": False,
        },
    ),
    "gpt-oss": ("gpt_oss", _GEMMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0}),
    "lfm2": ("lfm2", _GROUPED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "granite4": (
        "granitemoehybrid",
        _GROUPED
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 24}
        | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 16},
    ),
}
# Families that the code was not written for, to exercise the start-up probes.
OTHER_FAMILIES = {
    "opt": ("opt", _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "cohere": ("cohere", _GROUPED | {"logit_scale": 0.5}),
    "cohere2": ("cohere2", _GEMMA),
    "granite": ("granite", _GROUPED | {"logits_scaling": 4.0}),
    "gpt_neo": ("gpt_neo", {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "attention_types": [[["global"], 2]]}),
    "bert": ("bert", _SIZES),
    "minimax": ("minimax", _GROUPED | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}),
    "deepseek": (
        "deepseek_v3",
        _SIZES
        | {"num_key_value_heads": 4, "first_k_dense_replace": 2}
        | dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
    ),
}


def build_tokenizer(adds_bos=True, template=CHATML, special_tokens=SPECIAL_TOKENS):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 8,
        special_tokens=list(special_tokens),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS) + "\n\n"] * 3, trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|endoftext|>", chat_template=template
    )


def publishers_class(config):
    is_wrapper = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def build_model(family, **overrides):
    """`overrides` are for the text model's config."""
    model_type, sizes = copy.deepcopy((FAMILIES | RECENT_FAMILIES | OTHER_FAMILIES)[family])
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    if "text_config" in sizes:
        # Gemma 4 puts the padding token in the place of images.
        sizes["text_config"] = tokens | {"pad_token_id": 0} | sizes["text_config"] | overrides
    else:
        sizes = tokens | sizes | overrides
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    torch.manual_seed(0)
    model = publishers_class(config).from_config(config)
    # At their default size the blocks barely change a state, and biases are 0, which would hide mistakes.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def in_whole_blocks(family):
    """Widths for comparing with stock bitsandbytes, which under AVX-512 is wrong unless they are multiples of 64."""
    widths = {"hidden_size": 64, "n_embd": 64, "intermediate_size": 128, "head_dim": 16}
    return {name: width for name, width in widths.items() if name in FAMILIES[family][1]}


def save_model(folder, family, tokenizer=None, dtype=torch.float32, **overrides):
    model = build_model(family, **overrides).to(dtype)
    model.save_pretrained(folder)
    (tokenizer or build_tokenizer()).save_pretrained(folder)
    if hasattr(model.config, "vision_config"):
        # The publishers' own processors need torchvision.
        (folder / "processor_config.json").write_text('{"processor_class": "TokenizersBackend"}')
    return folder


def save_model_with_sink(folder, family="llama", tokenizer=None):
    """Save a model whose first token grows large in block 0, as long as it attends to itself alone.

    That block's attention is all but uniform and its output large. Every later token averages several values, which
    partly cancel.
    """
    model = build_model(family, hidden_size=64, num_hidden_layers=3, num_attention_heads=2, num_key_value_heads=1)
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.data *= 0.1
    attention.o_proj.weight.data *= 30
    for block in model.model.layers:
        block.mlp.down_proj.weight.data *= 0.1
    # As in a trained model, the first token's key and value stand out.
    model.get_input_embeddings().weight.data[:, :8] *= 0.05
    model.get_input_embeddings().weight.data[:2, :8] = 2 * torch.eye(2, 8)
    attention.v_proj.weight.data[:, :2] *= 4
    model.save_pretrained(folder)
    (tokenizer or build_tokenizer(adds_bos=False)).save_pretrained(folder)
    return folder


def save_model_that_amplifies_rounding(folder, family="llama"):
    """Its attention is so sharp, and any routers so undecided, that bf16 moves its outputs by over a tenth."""
    model = build_model(family, num_hidden_layers=6)
    for name, parameter in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            parameter.data *= 8
        if "q_proj" in name or "q_norm" in name:
            parameter.data *= 24
        if name.endswith("mlp.gate.weight"):
            parameter.data = parameter.data[:1] + 0.02 * parameter.data
    model.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return folder


def sentence(generator, shortest, longest):
    return " ".join(generator.choices(WORDS, k=generator.randint(shortest, longest)))


def pair_rows(count=6, seed=0):
    generator = random.Random(seed)
    return [
        {"query": sentence(generator, 3, 6), "pos": [sentence(generator, 6, 20)], "neg": [sentence(generator, 4, 12)]}
        for _ in range(count)
    ]


def chat_rows(count=4, seed=0):
    generator = random.Random(seed + 1000)
    roles = ["user", "assistant"]
    return [
        {"messages": [{"role": role, "content": sentence(generator, 2, 8)} for role in roles * (1 + number % 2)]}
        for number in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
