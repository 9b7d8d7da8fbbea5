"""`lp.History`: the moments through a run, and the spikes in them."""
