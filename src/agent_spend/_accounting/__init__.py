"""What a send cost. Knows nothing of OpenTelemetry, storage or any runtime."""
