"""Embedding and reranking, as sentence-transformers defines them."""
