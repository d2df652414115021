"""The tests that `tools/check-windows` leaves out, by what they need. See also storage/test_system.py."""

FOLDERS_LEFT_OUT = ["serving/server"]

_NEEDS = {
    "a file that is replaced, changed or removed while mapped": (
        "test_a_damaged_replacement_leaves_the_old_version_serving",
        "test_a_file_can_be_saved_over_itself",
        "test_a_file_that_claims_the_same_hash_gets_no_answer_from_the_entry",
        "test_an_entry_borrows_from_the_download_of_a_model_on_s3",
        "test_an_overlay_on_interleaved_matrices_outlives_the_conversion_of_its_base",
        "test_an_overlay_outlives_the_preparing_and_unpreparing_of_its_base",
        "test_a_load_and_a_verify_open_the_index_once",
        "test_a_missing_or_changed_base_is_named_with_the_tensor",
        "test_a_removed_file_is_no_longer_served",
        "test_a_replaced_base_is_noticed",
        "test_a_replacement_that_cannot_run_is_tried_once",
        "test_a_slow_compilation_holds_up_neither_other_models_nor_the_old_version",
        "test_a_stale_entry_is_passed_over_and_then_replaced",
        "test_a_store_of_one_file_sees_no_other",
        "test_a_version_whose_weights_were_written_over_is_not_served",
        "test_an_entry_that_is_swapped_while_the_engine_opens_it_is_not_used",
        "test_a_compile_checks_the_plan_and_the_weights",
        "test_an_entry_that_the_engine_refuses_is_not_kept",
        "test_cache_lists_and_clears",
        "test_each_root_method_is_compiled_once_from_one_copy_of_its_file",
        "test_outputs_equal_those_of_the_whole_model",
        "test_replacing_under_load_fails_no_request_and_mixes_no_versions",
        "test_saving_over_the_source_keeps_earlier_views",
        "test_truncating_in_place_kills_only_a_reader_that_mapped",
        "test_two_writers_and_a_reader_at_once",
        "test_verify_catches_every_flipped_byte_of_the_overlay_and_of_what_it_borrows",
    ),
    "symbolic links, which Wine does not make": (
        "test_a_base_is_never_written_over",
        "test_a_hub_caches_symlinks_are_followed",
        "test_a_link_that_is_pointed_elsewhere_finds_the_data_there",
        "test_a_link_under_another_name",
        "test_a_model_may_replace_itself",
        "test_a_replaced_file_keeps_its_permissions_and_its_symlink",
        "test_links_in_the_folder_are_not_followed",
        "test_names_are_printed_as_text",
        "test_saving_through_a_link",
        "test_the_pair_works_wherever_it_is_copied_and_through_links",
        "test_a_model_is_not_replaced_by_something_else[run m.fbm --save link.fbm]",
    ),
    "/proc, or resource limits": (
        "test_a_full_disk",
        "test_a_full_disk_leaves_nothing_behind",
        "test_a_small_file_that_expands_is_refused_under_caps_on_memory_and_time",
        "test_converting_takes_little_private_memory",
        "test_cycling_through_many_models_keeps_to_the_descriptor_limit",
        "test_lazy_tensors_peak_at_about_one",
        "test_no_weight_is_read",
        "test_prefetch_makes_resident_what_it_is_asked_for",
        "test_ten_thousand_views_hold_one_descriptor_which_goes_without_a_collection",
        "test_the_engine_gets_the_one_mapping_of_the_base",
    ),
    "fork": (
        "test_a_forked_child_compiles_its_own_models",
        "test_a_kill_in_the_middle_leaves_no_temporary_file_on_linux",
        "test_readers_in_threads_and_forked_children_agree",
        "test_serve_refuses_bad_arguments",
    ),
    "devices, named pipes or terminals": (
        "test_a_model_is_not_appended_to_itself",
        "test_a_name_cannot_leave_the_folder",
        "test_edit_and_run_write_to_stdout_alike",
        "test_files_and_folders",
        "test_progress_shows_on_a_terminal_only",
        "test_stdout_gets_the_model_and_nothing_else",
    ),
    "an engine session with default options, which can crash under Wine": (
        "test_an_entry_borrows_every_matrix",
        "test_an_export_is_complete_and_passes_the_checker",
        "test_what_onnx_would_lose_needs_consent",
    ),
    "owners and modes": ("test_new_data_is_as_private_as_its_graph",),
    "a sparse file, or it would fill the disk": ("test_a_sparse_file_larger_than_memory_opens",),
}


def unmet_need(item):
    return next((need for need, names in _NEEDS.items() if {item.name, item.originalname} & set(names)), None)
