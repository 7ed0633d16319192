"""Which part of a state folder a server uses, so that clusters which share one never mix.

`identity` says which cluster a server scales, `layout` finds that cluster's files, `legacy` judges
whose files lie at the top of a folder, and `follower` notices when the cluster is replaced.
"""
