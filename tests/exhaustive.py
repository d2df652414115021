"""Slow tests that widen what quicker ones cover. CI has no time for them, so they need `--exhaustive`."""

_NAMES = {
    # More real models. MiniLM and SmolLM2 always run, as do tiny models of these kinds.
    "test_the_same_32_greedy_tokens[t5-small]",
    "test_the_same_32_greedy_tokens[distilgpt2]",
    "test_reranking",
    "test_image_features",
    "test_resnet",
    "test_distilgpt2",
    # More architectures. Each task always has at least one.
    "test_classification[albert-regression]",
    "test_classification[deberta-v2-multi_label_classification]",
    "test_embedding[modernbert]",
    "test_embedding[mpnet]",
    "test_generation[bloom-False]",
    "test_generation[gemma2-True]",
    "test_generation[mixtral-True]",
    "test_images[convnext-]",
    "test_texts_with_more_end_tokens_do_not_disturb_their_neighbours",
    # Sweeps and sizes.
    "test_every_case_that_runs_passes_when_prepared",
    "test_a_million_tensors_and_a_million_nodes_work",
}


def is_exhaustive(item):
    return item.name in _NAMES and item.path.parent.name in ("transformers", "torch", "onnx", "fbm")
