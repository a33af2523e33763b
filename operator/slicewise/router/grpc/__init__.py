"""gRPC, spoken by grpcio on both sides. Messages pass through as bytes."""
