"""The keys of an image processor's settings, and of timm's."""

from fbmodel.transformers.keys import KnownKeys

# A key that only some processors read is passed over for the others, as transformers does.
PROCESSOR_KEYS = KnownKeys(
    followed=(
        *("image_processor_type", "feature_extractor_type", "do_convert_rgb"),
        *("do_resize", "size", "default_to_square", "use_square_size", "resample", "crop_pct"),
        *("do_center_crop", "crop_size"),
        *("do_rescale", "rescale_factor", "rescale_offset"),
        *("do_normalize", "image_mean", "image_std", "include_top", "do_flip_channel_order"),
    ),
    ignored=(
        # The pipelines give a processor one PIL image.
        *("input_data_format", "disable_grouping", "device", "return_tensors"),
        # For segmentation's targets, for models that also read text, and for do_pad.
        *("do_reduce_labels", "reduce_labels", "image_seq_length", "pad_size"),
        # Older versions saved these, and none reads them now.
        *("processor_class", "_processor_class", "_valid_processor_keys", "do_flip_channels"),
    ),
    neutral={"do_pad": [False], "data_format": ["channels_first"], "auto_map": [{}]},
)

TIMM_KEYS = KnownKeys(
    followed=(
        *("input_size", "img_size", "in_chans", "chans"),
        *("interpolation", "crop_pct", "crop_mode", "mean", "std"),
    ),
    ignored=(
        # Where the weights are from, and how timm would adapt them to another head or input.
        *("url", "file", "state_dict", "hf_hub_id", "hf_hub_filename", "source", "architecture", "tag"),
        *("custom_load", "first_conv", "classifier", "label_offset", "num_classes"),
        # Other sizes that the network can take.
        *("test_input_size", "test_crop_pct", "min_input_size", "fixed_input_size"),
        *("pool_size", "test_pool_size"),
        # transformers takes the labels from the top of config.json.
        *("label_names", "label_descriptions"),
        *("license", "description", "origin_url", "paper_name", "paper_ids", "notes"),
    ),
)
