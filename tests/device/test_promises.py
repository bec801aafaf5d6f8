"""What `tune` promises on the CPU holds with an accelerator too."""

from test_contract import (  # noqa: F401
    test_a_failing_step_is_named_and_undone,
    test_recommends_workers_and_keeps_the_rest,
    test_the_caller_reads_no_sample_and_keeps_its_live_workers,
    test_the_users_loader_is_freed_at_once_with_the_result,
    test_training_after_tuning_is_bit_identical,
)
