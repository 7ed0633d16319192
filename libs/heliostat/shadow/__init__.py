"""What Heliostat would have done beside what Ray's autoscaler did, as pure functions.

Each of our plans is made on the cluster as Ray's autoscaler has shaped it, so it repeats itself
until Ray acts. Plans are therefore not counted. Occasions are: each has one `Finding`.

moves      two rounds           -> the hosts that Ray added, and ours for the same demand
launches   those, and our plans -> findings about launches
removals   two rounds           -> findings about removals
costs      two rounds           -> what Ray's nodes cost in between, and what ours would have
compare    a round              -> all of these, and the totals
"""
