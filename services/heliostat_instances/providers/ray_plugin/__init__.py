"""VM clusters, through Ray's own `NodeProvider` plugins and node set-up.

| Module | Job |
|---|---|
| `internals` | The only import of Ray's private autoscaler modules |
| `launcher`, `config` | The file as Ray reads it, and the resources that it leaves out |
| `cloud`, `threads`, `listing` | The plugin's blocking calls |
| `cloud_fixes` | Corrections to Ray's AWS, Azure and GCP plugins |
| `launches`, `pending`, `removals` | What has been asked for and is not yet listed, or still is |
| `setups`, `attempt`, `ray_nodes`, `updater`, `commands` | Starting Ray on a machine |
| `provider` | All of those as one declarative provider |
"""
