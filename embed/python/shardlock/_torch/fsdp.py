"""Brings FSDP2 back to rest after an exception."""

from typing import Any


def reset_iteration(root: Any) -> None:
    """Clears what FSDP remembers of a pass that an exception cut short."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    # PyTorch 2.11 has no call for it.
    state = root._get_fsdp_state()
    shared, streams = state._state_ctx, state._comm_ctx
    idle = type(state._training_state).IDLE
    groups = [unit._fsdp_param_group for unit in shared.all_states if unit._fsdp_param_group]
    # FSDP's own streams may still use the buffers that are let go of below.
    for name in ("all_gather_copy_in", "all_gather", "reduce_scatter", "all_reduce"):
        state._device_handle.current_stream().wait_stream(getattr(streams, f"{name}_stream"))
    streams.all_gather_state = streams.reduce_scatter_state = None
    streams.post_forward_order.clear()
    shared.iter_forward_root = None
    shared.post_backward_final_callback_queued = False
    for unit in shared.all_states:
        unit._training_state = idle
        unit._modules_to_run_forward.clear()
    for group in groups:
        group._training_state = idle
        group._all_gather_result = group._partial_reduce_output = group._all_reduce_state = None
        group._post_reduce_event = group._reshard_after_forward_event = None
        group._post_forward_indices.clear()
        group._to_sharded()
