"""The tests compile thousands of tiny programs and time none of them, so they compile cheaply."""

import os

import jax

jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 4)
if jax.__version_info__[:2] == (0, 10):  # later releases refuse the first flag
    flags = os.environ.get("XLA_FLAGS", "")
    cheap = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{cheap} {flags}"
