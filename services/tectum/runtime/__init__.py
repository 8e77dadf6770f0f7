"""What every service needs: settings, errors, gRPC plumbing, probes and metrics."""
