"""Write pretrained.npz: what transformers and timm compute. It needs the `bench` extra."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from albums import OTHERS, SENTENCES, SIGLIP, probe, write_dinov2  # noqa: E402


def pixels(size):
    return torch.from_numpy(probe(size)).permute(0, 3, 1, 2)


outputs = {}
with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    for name, source, size in (
        ("tiny", write_dinov2(Path(folder)), 30),
        ("facebook/dinov2-small", "facebook/dinov2-small", 224),
    ):
        tokens = transformers.Dinov2Model.from_pretrained(source)(pixels(size)).last_hidden_state
        outputs[name] = tokens[0, ::16].numpy()  # the class token, and some patches
    for name in ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        outputs[name] = model.forward_features(pixels(84))[0, ::4].permute(1, 2, 0).numpy()
    for name in OTHERS:
        model = transformers.AutoModel.from_pretrained(name)
        found = getattr(model, "vision_model", model)(pixels(224))
        first = found.pooler_output if name == SIGLIP else found.last_hidden_state[:, 0]
        outputs[name] = torch.cat([first, found.last_hidden_state[0, -2:]]).numpy()
    model = transformers.AutoModel.from_pretrained(SIGLIP)
    tokens = transformers.AutoTokenizer.from_pretrained(SIGLIP)(
        [text.lower() for text in SENTENCES],
        padding="max_length",
        max_length=64,
        return_tensors="pt",
    )
    words = model.text_model(tokens.input_ids).pooler_output
    outputs["text"] = (torch.nn.functional.normalize(words) * model.logit_scale.exp()).numpy()
    model = transformers.AutoModel.from_pretrained(name := "microsoft/resnet-50")
    outputs[name] = model(pixels(84)).last_hidden_state[0, ::4].permute(1, 2, 0).numpy()
np.savez_compressed(HERE / "pretrained.npz", **outputs)
