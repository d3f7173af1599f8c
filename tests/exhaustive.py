"""Slow variants of tests that also run in a quicker form. Only `make test-all` runs these."""

EXHAUSTIVE = (
    "test_each_order_fits_with_the_same_bits_and_graphs[plan, ",
    "test_each_order_fits_with_the_same_bits_and_graphs[within a function",
    "test_each_order_fits_with_the_same_bits_and_graphs[within blocks",
    "test_each_order_fits_with_the_same_bits_and_graphs[a function within",
    *(
        f"test_what_else_a_compiled_step_may_have[{name}"
        for name in ("shapes", "autocast", "graph breaks", "their checkpoints")
    ),
    "test_a_fixed_plan_follows_the_compiler_to_other_shapes",
    "test_compiled_blocks_keep_both_promises[inductor",
    "test_a_replica_that_is_compiled_whole",
    "test_trainer_that_compiles",
    "test_examples.py::test_compiled",
    *(
        f"test_each_trainer_with_each_kind_of_budget[{name}"
        for name in ("KTO", "Reward", "RLOO", "Distillation", "GRPO")
    ),
    "test_ranks_that_lightning_starts_are_planned_too[ddp_spawn",
    "test_the_gpu_check_runs_on_the_cpu",
    "test_other_kinds_of_weights[4-bit",
    "test_lightning_with_manual_optimization",
    "test_a_small_evaluation_moves_nothing_once_it_is_known",
    "test_cuda_graphs_are_refused_with_a_way_out",
)
