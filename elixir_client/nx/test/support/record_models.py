"""Saves three models in a folder, with what transformers computes from them, for the tests.

With --random they have the same architectures and random weights, and nothing is downloaded.
"""

import json
import sys
from pathlib import Path

import torch
import transformers as hf
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

folder, is_random = Path(sys.argv[1]), "--random" in sys.argv
torch.manual_seed(0)
torch.set_grad_enabled(False)


def load(name, kind, config):
    target = folder / name.partition("/")[2]
    if is_random:
        kind(config).save_pretrained(target)
    else:
        snapshot_download(
            name,
            local_dir=target,
            allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"],
        )
    return kind.from_pretrained(target).eval()


sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
bert = load("sentence-transformers/all-MiniLM-L6-v2", hf.BertModel, hf.BertConfig(**sizes))
ids = torch.randint(1000, 20000, (3, 24))
mask = (torch.arange(24) < torch.tensor([[24], [7], [16]])).int()

resnet = load(
    "microsoft/resnet-50",
    hf.ResNetForImageClassification,
    hf.ResNetConfig(num_labels=1000, pad_token_id=0),
)
pixels = torch.randn(2, 3, 224, 224)

# Wider random weights than the default, which would repeat one token for ever.
gpt = load(
    "distilbert/distilgpt2",
    hf.GPT2LMHeadModel,
    hf.GPT2Config(n_layer=6, initializer_range=0.1, pad_token_id=50256),
)
prompt = torch.tensor([[464, 5256, 17204, 7166, 4572]])
tokens = gpt.generate(prompt, max_new_tokens=32, do_sample=False, pad_token_id=50256)[:, 5:]

expected = {
    "ids": ids,
    "mask": mask,
    "hidden": bert(ids, mask).last_hidden_state,
    "pixels": pixels.permute(0, 2, 3, 1),
    "logits": resnet(pixels).logits,
    "prompt": prompt,
    "tokens": tokens,
}
save_file({name: x.contiguous() for name, x in expected.items()}, folder / "expected.safetensors")

if not is_random:
    y, x = torch.meshgrid(*[torch.arange(16, 240)] * 2, indexing="ij")
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    logit, best = (
        resnet(((torch.stack([x, y, x * y % 256]) / 255 - mean) / spread)[None]).logits[0].max(0)
    )
    text = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2").decode(
        [*prompt[0], *tokens[0]]
    )
    printed = {"text": text, "label": resnet.config.id2label[int(best)], "logit": float(logit)}
    (folder / "expected.json").write_text(json.dumps(printed))
