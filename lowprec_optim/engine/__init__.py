"""Taking a step: planning it, and handing its work to the backends."""
