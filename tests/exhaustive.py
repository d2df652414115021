"""Slow tests that widen what quicker ones cover. CI has no time for them, so they need `--exhaustive`."""

_BY_FILE = {
    # More real models. CI runs MiniLM and SmolLM2, and tiny models of these kinds.
    "transformers/test_real_checkpoints.py": (
        "test_the_same_32_greedy_tokens[t5-small]",
        "test_the_same_32_greedy_tokens[distilgpt2]",
        "test_reranking",
        "test_image_features",
    ),
    "transformers/test_generation.py": (
        "test_a_real_summary_is_the_checkpoints_own[facebook/bart-large-cnn-None]",
        "test_a_real_summary_is_the_checkpoints_own[google-t5/t5-small-summarization]",
        "test_longrope_is_right_before_across_and_after_the_original_length[llama]",
    ),
    "transformers/test_images.py": (
        "test_real_checkpoints",
        "test_real_timm_resnet",
        "test_embedders_with_a_pooler_and_without",
        "test_timm_embedders_and_rebuilds",
    ),
    "transformers/test_real_spans.py": ("test_entities", "test_questions", "test_zero_shot_labels"),
    "transformers/test_real_whisper.py": ("test_whisper_tiny",),
    "transformers/test_speech.py": ("test_heads_too_narrow_for_the_fused_attention",),
    "torch/test_real_models.py": ("test_resnet", "test_distilgpt2"),
    # More architectures. In CI each task has at least one.
    "transformers/test_architectures.py": (
        "test_a_decoder_that_counts_padding_as_positions_gives_the_same_beside_others",
        "test_classification[albert-regression]",
        "test_classification[deberta-v2-multi_label_classification]",
        "test_embedding[modernbert]",
        "test_embedding[mpnet]",
        "test_generation[bloom-False]",
        "test_generation[qwen3-True]",
        "test_generation[mixtral-True]",
        "test_images[convnext-]",
        "test_texts_with_more_end_tokens_do_not_disturb_their_neighbours",
    ),
    "transformers/test_placeholders.py": (
        "test_a_model_that_changes_its_weights_as_it_is_loaded_is_built_from_those",
    ),
    "transformers/test_sentences.py": (
        "test_an_old_tokenizer_with_its_many_ignored_keys",
        "test_an_embedders_settings_are_followed[no suffix]",
        "test_a_bare_ranker_has_its_template_only_where_its_reference_does",
    ),
    # More ways back from a built file, each of which takes a build or two.
    "transformers/test_only_copy.py": (
        "test_a_head_that_the_task_leaves_out_goes_only_when_told[converted]",
        "test_an_image_classifier_keeps_its_names_labels_and_preprocessor",
        "test_the_first_releases_generator_is_built_again_over_itself",
    ),
    "transformers/test_other_layouts.py": ("test_int4_is_built_again_as_it_is_and_int8_is_refused",),
    "transformers/test_adapters.py": (
        "test_gpt2_whose_matrices_are_turned",
        "test_a_scaled_embedding",
        "test_an_encoder_and_a_decoder_with_more_tokens",
        "test_an_image_classifier_with_a_new_head_and_the_names_of_an_older_transformers",
        "test_an_embedder_gets_the_pooling_that_is_beside_its_adapter",
        "test_a_file_that_would_answer_otherwise_than_generate_is_refused[built file]",
        "test_a_file_that_would_answer_otherwise_than_generate_is_refused[GGUF]",
        "test_an_adapter_whose_network_and_stages_are_in_folders_of_any_name",
        "test_a_cross_encoders_adapter_brings_its_activation_limit_and_prompt",
        "test_a_new_head_does_not_get_the_activation_of_a_rankers",
        "test_a_ranker_that_stays_one_keeps_the_scale_of_its_scores",
        "test_each_task_is_checked_and_an_adapter_with_its_bases_settings_changes_none",
        "test_a_checkpoints_folder_as_the_base_and_a_file_that_borrows_from_one",
    ),
    "transformers/test_gguf_build.py": tuple(
        f"test_the_greedy_text_is_that_of_transformers[{name}]"
        for name in ("qwen3", "gemma2", "gemma3", "phi3")
    ),
    # tools/check-packages installs from git too, and without a kernel.
    "test_installed.py": ("test_build_run_view_and_serve[git]",),
    # Sweeps and sizes.
    "formats/onnx/test_node_cases.py": (
        "test_every_case_that_runs_passes_when_prepared",
        "test_every_case_comes_back_equal_and_runs_wherever_the_plain_engine_does[the engine's]",
    ),
    "formats/fbm/test_limits.py": ("test_a_million_tensors_and_a_million_nodes_work",),
}
EXHAUSTIVE = {f"tests/{file}::{name}" for file, names in _BY_FILE.items() for name in names}
