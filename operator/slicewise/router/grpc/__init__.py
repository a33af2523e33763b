"""gRPC: from clients by h2, which lets us bound and drain them, and to pods by grpcio. Messages stay bytes."""
