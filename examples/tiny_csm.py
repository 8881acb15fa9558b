"""Writes a tiny CSM with random weights, as transformers saves one. What it says is noise.

python examples/tiny_csm.py /tmp/tiny-csm
"""

import sys

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CsmConfig, CsmForConditionalGeneration, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for message in messages %}"
    "{{ bos_token }}[{{ message.role }}]{{ message.content[0].text }}{{ eos_token }}{% endfor %}"
)


@torch.no_grad()
def write_checkpoint(folder, groups=4, codes=64):
    names = ["<|begin_of_text|>", "<|end_of_text|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=names[0], eos_token=names[1], chat_template=TEMPLATE
    ).save_pretrained(folder)

    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    layers |= {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
    frames = {"num_codebooks": groups, "vocab_size": codes}
    codec = {"model_type": "mimi", "num_quantizers": groups, "codebook_size": codes}
    codec |= {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16}
    config = CsmConfig(
        **layers | frames,
        text_vocab_size=len(names),
        bos_token_id=0,
        pad_token_id=1,
        audio_token_id=None,
        audio_eos_token_id=None,
        codebook_pad_token_id=codes - 1,
        depth_decoder_config=layers | frames | {"backbone_hidden_size": 32},
        codec_config=layers | codec | {"num_filters": 4, "upsample_groups": 32},
    )
    torch.manual_seed(0)
    model = CsmForConditionalGeneration(config)
    # transformers' own initial values give silence, and codebooks in which all codes sound alike.
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if weight.ndim > 1 and weight.is_floating_point():
            weight.normal_(std=(0.7 if "codec" in name else 1.5) * weight[0].numel() ** -0.5)
    model.generation_config.update(do_sample=True, temperature=0.9, top_k=50)
    model.save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    write_checkpoint(sys.argv[1])
