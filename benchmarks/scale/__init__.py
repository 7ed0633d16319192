"""The four services on a large simulated cluster."""
