"""HTTP/1.1, parsed by httptools. A general server and client would take four times as long over each request."""
