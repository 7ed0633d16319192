"""What can hold work: live nodes, nodes on their way, and node types to launch."""
