"""Runs a whole loop as one CUDA graph, so that no turn of it goes back to the host."""

from typing import Any

COMPILER_OPTIONS: dict[str, Any] = {
    # XLA's own list leaves out loops.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE"
    ),
    "xla_gpu_graph_min_graph_size": 1,
    # The first pass would write out every term of a single row's product, and then sum them. The
    # second would have the host work out where a scan's slices lie, which breaks up the graph.
    "xla_disable_hlo_passes": "dot-strength-reduction,dynamic-slice-annotator",
}
