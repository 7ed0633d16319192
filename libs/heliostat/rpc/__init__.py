"""What every gRPC server and client of ours shares: security, deadlines, retries and errors."""
