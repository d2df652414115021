"""Slow tests that widen what quicker ones cover. CI has no time for them, so they need `--exhaustive`."""

_BY_FILE = {
    # More real models. CI runs MiniLM and SmolLM2, and tiny models of these kinds.
    "transformers/test_real_checkpoints.py": (
        "test_the_same_32_greedy_tokens[t5-small]",
        "test_the_same_32_greedy_tokens[distilgpt2]",
        "test_reranking",
        "test_image_features",
    ),
    "torch/test_real_models.py": ("test_resnet", "test_distilgpt2"),
    # More architectures. In CI each task has at least one.
    "transformers/test_architectures.py": (
        "test_classification[albert-regression]",
        "test_classification[deberta-v2-multi_label_classification]",
        "test_embedding[modernbert]",
        "test_embedding[mpnet]",
        "test_generation[bloom-False]",
        "test_generation[gemma2-True]",
        "test_generation[mixtral-True]",
        "test_images[convnext-]",
        "test_texts_with_more_end_tokens_do_not_disturb_their_neighbours",
    ),
    "transformers/test_placeholders.py": (
        "test_a_model_that_changes_its_weights_as_it_is_loaded_is_built_from_those",
    ),
    # Sweeps and sizes.
    "formats/onnx/test_node_cases.py": ("test_every_case_that_runs_passes_when_prepared",),
    "formats/fbm/test_limits.py": ("test_a_million_tensors_and_a_million_nodes_work",),
}
EXHAUSTIVE = {f"tests/{file}::{name}" for file, names in _BY_FILE.items() for name in names}
