"""The autoscaler service: the loop that turns demand into plans."""
