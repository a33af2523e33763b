"""HTTP/1.1 on httptools. A general framework would cost more per request than a small model does."""
