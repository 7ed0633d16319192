"""The life of an instance, as pure functions: a fleet and a time go in, and a `Step` comes out.

admit      a plan                    -> recorded launches and removals
observe    the provider's and Ray's  -> instances that follow what is true
drains     Ray's answer to a drain   -> an instance that leaves or stays
withdrawal a pause or another writer -> decisions that are taken back
targets    the fleet                 -> the change to ask of the provider
"""
