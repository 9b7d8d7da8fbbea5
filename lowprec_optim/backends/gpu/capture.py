"""CUDA graphs, which cannot hold a step."""

import torch


def refuse_capture() -> None:
    """Raise if the current stream is being captured. Never starts CUDA."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A step cannot be captured in a CUDA graph: every replay would repeat its step count, "
            "learning rate and dither. Capture forward and backward only, and step after each "
            "replay, without step_in_backward."
        )
