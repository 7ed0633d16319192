"""A simulated provider, with boot times, shortages and pre-emptions."""
