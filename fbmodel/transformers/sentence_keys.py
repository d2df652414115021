"""Every key that sentence-transformers or the text-classification pipeline reads, by its file."""

from fbmodel.formats.safetensors.built.stages import MODE_FLAGS
from fbmodel.transformers.keys import Keys

# `kwargs` names the arguments of a call that a stage is given, and a built file's calls have none.
MODULE = Keys(followed=("path", "type"), idle=("idx", "name", "kwargs"))
PIPELINE = Keys(
    followed=("prompts", "default_prompt_name", "truncate_dim", "activation_fn"),
    idle=("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules"),
    fixed={"model_type": ("SentenceTransformer", "CrossEncoder")},
)
NETWORK = Keys(
    followed=(
        *("max_seq_length", "query_length", "document_length", "do_lower_case"),
        *("modality_config", "module_output_name", "processing_kwargs"),
        *("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs", "model_args", "model_kwargs"),
    ),
    idle=("unpad_inputs", "backend", "cache_dir"),
    fixed={
        "transformer_task": ("feature-extraction", "sequence-classification", "text-generation"),
        "query_expansion": (),
        "tokenizer_name_or_path": (),
    },
)
MODALITY = Keys(
    fixed={
        "method": ("forward",),
        "method_output_name": ("last_hidden_state", "pooler_output", "logits"),
        "format": ("auto", "flat", "structured"),
    }
)
PROCESSING = Keys(followed=("text", "common", "chat_template"), idle=("image", "audio", "video"))
_CUTTING = {"truncation": (True, "longest_first"), "padding": (True, False, "longest", "do_not_pad")}
TOKENIZING = Keys(
    followed=("max_length",),
    idle=("padding_side", "pad_to_multiple_of", "return_tensors", "logits_to_keep", "verbose"),
    fixed=_CUTTING | {"add_special_tokens": (True,), "return_attention_mask": (True,), "stride": (0,)},
)
# Any other key there is a variable of the template.
TEMPLATING = Keys(
    followed=("max_length", "restore_suffix"),
    idle=("return_tensors",),
    fixed=_CUTTING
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
MODEL_ARGUMENTS = Keys(idle=(*OF_LOADING, "add_pooling_layer"))

_NAMES = "module_input_name", "module_output_name"
STAGES = {
    "Pooling": Keys(
        followed=("pooling_mode", "include_prompt", *MODE_FLAGS.values()),
        idle=("embedding_dimension", "word_embedding_dimension"),
    ),
    "Dense": Keys(("in_features", "out_features", "bias", "activation_function", "use_residual", *_NAMES)),
    "LayerNorm": Keys(("dimension",)),
    "Normalize": Keys(_NAMES),
    "Dropout": Keys(idle=("dropout",)),
    "LogitScore": Keys(("true_token_id", "false_token_id", "module_input_name")),
}

# The rest of config.json is the network's, which is traced as it is.
CONFIG = Keys(
    followed=(
        "id2label",
        "architectures",
        "is_causal",
        "sentence_transformers",
        "sbert_ce_default_activation_function",
    ),
    # The pipeline asks for the first only of a model without labels.
    idle=("function_to_apply", "label2id"),
    fixed={"problem_type": ("regression", "single_label_classification", "multi_label_classification")},
)
CONFIG_OF_RANKER = Keys(followed=("activation_fn",), idle=("version",))
# Under these keys, config.json has settings or code for a pipeline, by any of its names.
BY_PIPELINE = "task_specific_params", "custom_pipelines"
PIPELINES = "text-classification", "sentiment-analysis"
