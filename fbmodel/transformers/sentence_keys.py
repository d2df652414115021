"""Every key that sentence-transformers or the text-classification pipeline reads, by its file."""

from fbmodel.formats.safetensors.built.stages import MODE_FLAGS
from fbmodel.transformers.keys import KnownKeys

# `kwargs` names the arguments of a call that a stage is given, and a built file's calls have none.
MODULE = KnownKeys(followed=("path", "type"), ignored=("idx", "name", "kwargs"))
PIPELINE = KnownKeys(
    followed=("prompts", "default_prompt_name", "truncate_dim", "activation_fn"),
    ignored=("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules"),
    neutral={"model_type": ("SentenceTransformer", "CrossEncoder")},
)
NETWORK = KnownKeys(
    followed=(
        *("max_seq_length", "query_length", "document_length", "do_lower_case"),
        *("modality_config", "module_output_name", "processing_kwargs"),
        *("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs", "model_args", "model_kwargs"),
    ),
    ignored=("unpad_inputs", "backend", "cache_dir"),
    neutral={
        "transformer_task": ("feature-extraction", "sequence-classification", "text-generation"),
        "query_expansion": (),
        "tokenizer_name_or_path": (),
    },
)
MODALITY = KnownKeys(
    neutral={
        "method": ("forward",),
        "method_output_name": ("last_hidden_state", "pooler_output", "logits"),
        "format": ("auto", "flat", "structured"),
    }
)
PROCESSING = KnownKeys(followed=("text", "common", "chat_template"), ignored=("image", "audio", "video"))
_CUTTING = {"truncation": (True, "longest_first"), "padding": (True, False, "longest", "do_not_pad")}
TOKENIZING = KnownKeys(
    followed=("max_length",),
    ignored=("padding_side", "pad_to_multiple_of", "return_tensors", "logits_to_keep", "verbose"),
    neutral=_CUTTING | {"add_special_tokens": (True,), "return_attention_mask": (True,), "stride": (0,)},
)
# Any other key there is a variable of the template.
TEMPLATING = KnownKeys(
    followed=("max_length", "restore_suffix"),
    ignored=("return_tensors",),
    neutral=_CUTTING
    | dict.fromkeys(
        ("continue_final_message", "return_assistant_tokens_mask", "sanitize_control_tokens"), (False,)
    )
    | dict.fromkeys(("chat_template", "tokenizer_kwargs", "tokenize", "return_dict", "tools"), ()),
)
# Where files come from, and in what precision and by which code they run. A build is of float32.
OF_LOADING = (
    *("trust_remote_code", "token", "cache_dir", "revision", "subfolder", "local_files_only", "use_fast"),
    *("dtype", "torch_dtype", "device_map", "low_cpu_mem_usage", "use_safetensors"),
    *("attn_implementation", "_attn_implementation", "experts_implementation"),
)
OF_OTHER_FILES = "gguf_file", "return_unused_kwargs", "code_revision"
MODEL_ARGUMENTS = KnownKeys(ignored=(*OF_LOADING, "add_pooling_layer"))

_NAMES = "module_input_name", "module_output_name"
STAGES = {
    "Pooling": KnownKeys(
        followed=("pooling_mode", "include_prompt", *MODE_FLAGS.values()),
        ignored=("embedding_dimension", "word_embedding_dimension"),
    ),
    "Dense": KnownKeys(
        ("in_features", "out_features", "bias", "activation_function", "use_residual", *_NAMES)
    ),
    "LayerNorm": KnownKeys(("dimension",)),
    "Normalize": KnownKeys(_NAMES),
    "Dropout": KnownKeys(ignored=("dropout",)),
    "LogitScore": KnownKeys(("true_token_id", "false_token_id", "module_input_name")),
}

# The rest of config.json is the network's, which is traced as it is.
CONFIG = KnownKeys(
    followed=(
        "id2label",
        "architectures",
        "is_causal",
        "sentence_transformers",
        "sbert_ce_default_activation_function",
    ),
    # The pipeline asks for the first only of a model without labels.
    ignored=("function_to_apply", "label2id"),
    neutral={"problem_type": ("regression", "single_label_classification", "multi_label_classification")},
)
CONFIG_OF_RANKER = KnownKeys(followed=("activation_fn",), ignored=("version",))
# Under these keys, config.json has settings or code for a pipeline, by any of its names.
BY_PIPELINE = "task_specific_params", "custom_pipelines"
PIPELINES = "text-classification", "sentiment-analysis"
