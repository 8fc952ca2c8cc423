"""What every process needs: configuration, errors, gRPC plumbing and a life cycle."""
