"""A tokenizer of bytes with a chat template, and a tiny model with random weights."""

from importlib import resources

import tokenizers
import transformers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token=SPECIAL[2],
        pad_token=SPECIAL[0],
        chat_template=(resources.files("trl") / "chat_templates/qwen3.jinja").read_text(),
    )


def model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=260, **sizes, **heads))
