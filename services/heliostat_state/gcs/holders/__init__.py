"""Finds the jobs, actors, placement groups and tasks that hold a cluster's nodes.

`reader` decides when to read the GCS, `reading` puts one reading together from `jobs`, `actors`,
`groups`, `tasks` and `deployers`, and `answers` serves it. Scaling depends on none of this.

Ray's records hold secrets: runtime environments, entry points, error texts and a job's metadata.
Each module copies the few values that it needs out of a record, and keeps no record.
"""
