"""Tiny random adapters, trained and saved by peft, and peft's own answers with them."""

import warnings

import numpy as np

import fbmodel
from tests.support import optional

torch, transformers, peft = map(optional, ("torch", "transformers", "peft"))

IDS = np.array([[1, 40, 7, 258, 100, 41, 2], [1, 9, 9, 200, 30, 40, 2]])


def network_of(folder, auto="ForCausalLM", tokens=None, **options):
    torch.manual_seed(1)
    auto = getattr(transformers, f"AutoModel{auto}")
    network = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)
    if tokens:
        network.resize_token_embeddings(tokens, mean_resizing=False)
    return network


def save_adapter(folder, network, *, saving=None, **config):
    """Everything that peft would train gets new numbers. Returns the model as it is after that."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tuned = peft.get_peft_model(network, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | config))
        with torch.no_grad():
            for parameter in tuned.parameters():
                if parameter.requires_grad:
                    parameter += 0.1 * torch.randn_like(parameter)
        tuned.save_pretrained(folder, **saving or {})
    return tuned.eval()


def peft_logits(tuned, ids=IDS):
    with torch.no_grad():
        logits = tuned(input_ids=torch.from_numpy(ids), attention_mask=torch.ones(ids.shape).long()).logits
    return (logits[:, -1] if logits.ndim == 3 else logits).numpy()


def our_logits(model, ids=IDS):
    executable = fbmodel.compile(model, threads=1)
    run = executable.start().run if model.metadata["task"] == "text-generation" else executable.run
    return run({"input_ids": ids, "attention_mask": np.ones_like(ids)})["logits"]


def assert_close(ours, theirs, tolerance=2e-4):
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()
